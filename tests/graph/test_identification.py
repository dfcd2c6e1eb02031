import re
from itertools import combinations, pairwise, product

import numpy as np
import pytest

from benchmarks.identification import random_graph, random_questions, y0_verdict
from fedcm_lightning.data.synthetic import DiscreteSCM
from fedcm_lightning.errors import GraphError, QueryError
from fedcm_lightning.graph import ADMG, identify

NAPKIN = "W -> Z -> X -> Y; W <-> X; W <-> Y"


def compile_formula(formula, model):
    """The printed formula as a Python function of binary variables, so that the test reads what a user reads."""
    joint, nodes = model.joint(), model.graph.nodes

    def mass(values):
        return joint[tuple(values.get(node, slice(None)) for node in nodes)].sum()

    def probability(match):
        given = match[1].partition(" | ")[2]
        both, given = (", ".join(f"{n.rstrip('_')}={n}" for n in re.findall(r"\w+", s)) for s in (match[1], given))
        return f"(mass(dict({both}))/mass(dict({given})))"

    def python(text):
        text = re.sub(r"P\((.*?)\)", probability, text.replace("'", "_"))
        text = re.sub(r"sum_\{(.*?)\} \[", r"total(lambda \1:", text).replace("]", ")")
        return re.sub(r"\) (?!/)", ")*", text)

    def total(body):
        return sum(body(*values) for values in product((0, 1), repeat=body.__code__.co_argcount))

    main, *definitions = formula.split("\nwhere ")
    scope = {"mass": mass, "total": total}
    for name, arguments, body in (re.fullmatch(r"(\w+)\((.*?)\) = (.*)", each).groups() for each in definitions):
        scope[name] = eval(f"lambda {arguments}: {python(body)}", scope)
    main, _, spare = main.partition(", for any value of ")
    return eval(f"lambda {', '.join(nodes)}: {python(main)}", scope), re.findall(r"\w+", spare)


def assert_formula_is_true(verdict, model, rng):
    function, spare = compile_formula(verdict.formula, model)
    outcome, given = verdict.outcome, verdict.given
    for _ in range(2):
        values = {node: int(rng.integers(2)) for node in (*verdict.treatment, *outcome, *given, *spare)}
        table = model.marginal([*given, *outcome], {node: values[node] for node in verdict.treatment})
        table = table[tuple(values[node] for node in given)]
        truth = table[tuple(values[node] for node in outcome)] / table.sum()
        unbound = dict.fromkeys(model.graph.nodes, "must not be read")
        assert function(**unbound | values) == pytest.approx(truth, abs=1e-9), verdict


@pytest.mark.parametrize("conditional", [False, True])
def test_verdicts_match_y0(conditional):
    questions = list(random_questions(100, conditional, seed=1, largest=7))
    verdicts = [identify(*question).identifiable for question in questions]
    assert verdicts == [y0_verdict(question, repaired=True) for question in questions]
    assert 15 < sum(verdicts) < 85


@pytest.mark.parametrize("conditional", [False, True])
def test_formulas_equal_the_exact_truth(conditional):
    rng = np.random.default_rng(0)
    verdicts = [identify(*question) for question in random_questions(150, conditional, largest=7)]
    answered = [verdict for verdict in verdicts if verdict.identifiable]
    for seed, verdict in enumerate(answered):
        assert_formula_is_true(verdict, DiscreteSCM.random(verdict.graph, {}, seed, 2, concentration=1), rng)
    assert len(answered) > 70


@pytest.mark.parametrize("longest_inline", [1, 12])
def test_ratios_and_named_sums_equal_the_exact_truth(longest_inline, monkeypatch):
    """Confounded chains need the ratios that uniformly random graphs hardly ever do."""
    monkeypatch.setattr("fedcm_lightning.graph.formula._LONGEST_INLINE", longest_inline)
    rng, names, formulas = np.random.default_rng(longest_inline), "ABCDEFG", []
    skips = [(a, b) for a, b in combinations(names, 2) if a + b not in names]
    while len(formulas) < 30:
        directed, bidirected = ([pair for pair in skips if rng.random() < chance] for chance in (0.1, 0.3))
        graph = ADMG(names, [*pairwise(names), *directed], bidirected)
        verdict = identify(graph, names[rng.integers(6)], "G")
        if verdict.identifiable and "/" in verdict.formula:
            assert_formula_is_true(verdict, DiscreteSCM.random(graph, {}, len(formulas), 2, concentration=1), rng)
            formulas.append(verdict.formula)
    assert longest_inline > 1 or any("where Q1" in formula for formula in formulas)


@pytest.mark.parametrize(
    ("graph", "given", "formula"),
    [
        ("X -> Y", (), "P(Y | X)"),
        ("Y -> X; X <-> Y", (), "P(Y)"),
        ("X <- Z -> Y; X -> Y", (), "sum_{Z} [P(Z) P(Y | Z, X)]"),
        ("X <- Z -> Y; X -> Y", {"Z": 1}, "P(Y | Z, X)"),
        ("X -> M -> Y; X <-> M", "M", "P(Y | M)"),
        ('"X\'" -> X -> Y <- "X\'"', (), 'sum_{"X\'"} [P("X\'") P(Y | "X\'", X)]'),
        (
            NAPKIN,
            (),
            "sum_{W} [P(W) P(X | W, Z) P(Y | W, Z, X)] / sum_{W} [P(W) P(X | W, Z)], for any value of Z",
        ),
    ],
)
def test_textbook_formulas(graph, given, formula):
    verdict = identify(graph, "X", "Y", given)
    assert (verdict.formula, verdict.hedge) == (formula, ())
    assert str(verdict).endswith(f"is identifiable: {formula}")


def test_the_hedge_is_the_confounded_set_alone():
    verdict = identify("I -> X -> M -> Y; X <-> M; I -> Y", "X", "Y")
    assert (verdict.identifiable, verdict.formula, verdict.hedge) == (False, None, ("X", "M"))
    assert str(verdict).startswith('P(Y | do(X)) is not identifiable: hidden common causes join "X", "M"')


def test_a_condition_can_destroy_identifiability():
    graph = "X -> W <- Y; X <-> W"
    assert identify(graph, "X", "Y").identifiable
    assert not identify(graph, "X", "Y", "W").identifiable


def test_part_of_a_group_does_not_block_the_rest():
    graph = "M = a, b; X -> M -> Y; X <-> M"
    assert identify(graph, "X", "Y", ["a", "b"]).formula == identify(graph, "X", "Y", "M").formula == "P(Y | M)"
    assert not identify(graph, "X", "Y", "a").identifiable
    assert not identify(graph, "X", "b", "a").identifiable
    assert identify(graph, ["a", "b"], "Y").formula == "P(Y | M)"


def test_questions_about_part_of_a_group_match_a_graph_of_its_columns():
    rng, answered = np.random.default_rng(0), 0
    for seed, (graph, treatment, outcome, given) in enumerate(random_questions(80, True, seed=2, largest=5)):
        group = given.pop(0)
        grouped = ADMG(graph.nodes, graph.directed_edges, graph.bidirected_edges, {group: ["a", "b"]})
        directed, bidirected = (
            [pair for edge in edges for pair in product(*map(grouped.columns, edge))] + [("a", "b")]
            for edges in (graph.directed_edges, graph.bidirected_edges)
        )
        spelled_out = ADMG(grouped.all_columns, directed, bidirected)
        question = [(outcome, [*given, "a"]), ([*outcome, "b"], given), (["a"], [*given, "b"])][seed % 3]
        verdict = identify(grouped, treatment, *question)
        assert verdict.identifiable == identify(spelled_out, treatment, *question).identifiable
        if verdict.identifiable:
            answered += 1
            assert_formula_is_true(verdict, DiscreteSCM.random(spelled_out, {}, seed, 2, concentration=1), rng)
    assert answered > 20


@pytest.mark.parametrize(
    ("question", "message"),
    [
        (("treatmnt", "y"), r'no variable "treatmnt" \(closest: "treatment"\)'),
        (("treatment", "treatment"), "both a treatment and an outcome"),
        (("treatment", "y", "y"), "both an outcome and a condition"),
        (("baseline", "y", "age"), '"age" can\'t be both a treatment and a condition'),
        (("age", "y"), "give it its own node"),
        (("treatment", []), "no outcome"),
    ],
)
def test_bad_questions(question, message):
    with pytest.raises(QueryError, match=message):
        identify("baseline = age, sex; baseline -> treatment -> y", *question)


def test_the_graph_may_be_a_file(tmp_path):
    path = tmp_path / "my graph.txt"
    with pytest.raises(GraphError, match="Can't read the graph file"):
        identify(str(path), "X", "Y")
    path.write_text("X -> Y")
    assert identify(path, "X", "Y").formula == identify(str(path), "X", "Y").formula == "P(Y | X)"


def test_two_hundred_nodes_without_confounding_are_identifiable():
    graph = random_graph(np.random.default_rng(0), 200, directed=0.05, bidirected=0)
    outcome = graph.nodes[-1]
    treatment = graph.parents(outcome)[0]
    assert identify(graph, treatment, outcome, graph.nodes[:1]).formula.count("P(") > 20
    bow = ADMG(graph.nodes, graph.directed_edges, [(treatment, outcome)])
    assert identify(bow, treatment, outcome).hedge == (treatment, outcome)
