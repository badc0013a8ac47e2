"""What a test says of a scenario's result."""


def assert_passes(result):
    assert result.verdict == "passed", result.crash or result.failed_checks or result.reason
