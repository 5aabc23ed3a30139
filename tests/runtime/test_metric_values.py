import prometheus_client
from hypothesis import given
from hypothesis import strategies as st

from reconcilekit.runtime.observers.metrics import Counter, Histogram

BOUNDS = (1e-8, 0.005, 1, 2.5, 3600)


def samples(metric):
    [family] = metric.collect()
    kept = [one[:3] for one in family.samples if not one.name.endswith("_created")]
    return family.name, family.type, kept


@given(st.lists(st.sampled_from(BOUNDS) | st.floats(0, 1e4)))
def test_they_show_what_prometheus_clients_own_do(values):
    histograms = (
        Histogram("wait", "Text.", ["lane"], BOUNDS),
        prometheus_client.Histogram("wait", "Text.", ["lane"], buckets=BOUNDS, registry=None),
    )
    ours = Counter("passes", "Text.", ["lane"])
    theirs = prometheus_client.Counter("passes", "Text.", ["lane"], registry=None)
    for value in values:
        ours.labels("a").value += 1
        theirs.labels("a").inc()
        for histogram in histograms:
            histogram.labels("a").observe(value)

    assert samples(histograms[0]) == samples(histograms[1])
    assert samples(ours) == samples(theirs)
