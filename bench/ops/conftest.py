from fastdecode.measure import present


def pytest_terminal_summary(terminalreporter):
    rows = [row for report in terminalreporter.stats.get("passed", []) for _, row in report.user_properties]
    if rows:
        terminalreporter.write_line(present.table(rows))
        terminalreporter.write_line("An op whose bytes fit in a cache can pass 100% of the memory's bandwidth.")
