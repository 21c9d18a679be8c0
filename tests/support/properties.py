"""Settings for property tests: the same examples in every run, and no limit on their time."""

from hypothesis import HealthCheck, settings

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
