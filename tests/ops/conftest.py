from tests.support.engine_fixtures import *  # noqa: F403
