from benchmarks.audit import EPSILON, lower_bound


def test_the_audit_finds_less_than_the_stated_epsilon_and_catches_missing_noise(fix_noise):
    assert 0 < lower_bound(200) < EPSILON < lower_bound(30, noise=0)
