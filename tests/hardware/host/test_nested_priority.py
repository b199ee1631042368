import os

from seedline.hardware.host.scheduling import LOOP_PRIORITY, use_real_time_priority


def test_nested_priority_context_keeps_outer_priority():
    with use_real_time_priority(LOOP_PRIORITY):
        policy = os.sched_getscheduler(0)
        with use_real_time_priority(LOOP_PRIORITY):
            pass
        assert os.sched_getscheduler(0) == policy
