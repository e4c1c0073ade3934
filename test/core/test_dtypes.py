import pickle

from rockgen.core.dtypes import F16


def test_a_type_reaches_a_worker_after_its_limits_were_read():
    assert F16.limits.max == 65504
    copy = pickle.loads(pickle.dumps(F16))
    assert copy == F16 and copy.limits.max == 65504
