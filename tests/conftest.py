import pytest

from harness.runner.session import Session
from harness.scenario.cases import case_of


@pytest.fixture(scope="session")
def session(tmp_path_factory):
    """One warm fork server for all the tests of a pytest process."""
    with Session(work=tmp_path_factory.mktemp("work"), find_cures=False) as shared:
        yield shared


@pytest.fixture(scope="session")
def run_scenario(session):
    """Runs a scenario, given by its keys, on real ranks. Its own modules are looked up in `folder`."""

    def run(folder=None, **keys):
        (case,) = case_of(keys)
        case.folder = folder or case.folder
        session.prepare([case])
        return session.run(case)

    return run
