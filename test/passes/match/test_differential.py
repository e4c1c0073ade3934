"""Generated graphs: the true ones fold, and all that compile give upstream's values."""

from hypothesis import HealthCheck, Phase, given, settings

from support.matching import check_values, match, only_attention
from support.spellings import NEAR_MISSES, NOT_ATTENTIONS, attention_graphs


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def assert_folds(graph):
    found = only_attention(graph.text)
    assert (found.masks, found.unfolded) == (graph.masks, [])
    assert (found.batch, found.heads, found.rows, found.keys) == graph.extents
    assert found.has_lse == graph.has_lse


@examples(200)
@given(attention_graphs())
def test_every_spelling_folds(graph):
    assert_folds(graph)


@examples(15)
@given(attention_graphs())
def test_folded_graphs_keep_their_values(graph):
    assert_folds(graph)
    check_values(graph.text, graph.inputs, graph.precision)


@examples(25)
@given(attention_graphs(NEAR_MISSES))
def test_near_misses_keep_their_values(graph):
    only_attention(graph.text)
    check_values(graph.text, graph.inputs, graph.precision)


@examples(30)
@given(attention_graphs(NOT_ATTENTIONS))
def test_other_softmaxes_are_left_alone(graph):
    found = match(graph.text)
    assert not found.attentions
    assert found.host_ops.count("tosa.matmul") == 2
