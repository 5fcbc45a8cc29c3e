from fastdecode.cli.main import main

raise SystemExit(main())
