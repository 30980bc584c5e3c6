from hypothesis import settings

# Property tests are seeded and quick: a failure repeats, and CI's time stays flat.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
