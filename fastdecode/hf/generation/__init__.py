"""One call of `generate`: route.py decides, plain.py runs it, and lockstep.py runs it for code that watches."""
