from itertools import combinations

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.identification import random_graph
from fedcm_lightning.errors import GraphError
from fedcm_lightning.graph import ADMG, PartialGraph, as_graph

FRONT_DOOR = ADMG(directed=[("Z", "X"), ("X", "Y")], bidirected=[("Z", "Y")])
GML_NODES = 'node [ id 0 label "Z" ] node [ id 1 label "X" ] node [ id 2 label "Y" ]'
GML_CHAIN = f"directed 1 {GML_NODES} edge [ source 0 target 1 ] edge [ source 1 target 2 ]"
PIECES = [*'ab1 \n"\\#;,={}[]<>-:o', "->", "<->", "--", "dag {", "digraph {", "graph [", "node [ id 1 ]", "latent"]


@pytest.mark.parametrize(
    "text",
    [
        "Z -> X\nX -> Y\nZ <-> Y",
        "\ufeff# front door\r\n\r\n  Y <- X <- Z  # a chain\r\nY<->Z;\r\nZ->X\r\nX\r\n",
        "Z\t-->\tX\rX \u2013> Y\rZ <\u2014> Y",
        "Z \u2192 X \u27f6 Y \u2194 Z",
        '"Z" -> \u201cX\u201d; "\\u0058"\u00a0->\u00a0Y; Z <--> Y',
        'dag {\nbb="-3,0,1,1"\nZ [exposure,pos="-2.2,1.5"]\nY [outcome]\nZ -> X\nX -> Y [beta=-.5]\nZ <-> Y\n}',
        "// saved\ndag G { U [latent] U -> {Z Y}; Y <- X <- Z }",
        'dag { "a b" [unobserved]; {V W} [latent]; Z <- "a b" <-> V -> Y; {Z} -> W -> X -> Y }',
        "/* note */ strict digraph G {\n rankdir=LR; node [shape=box]; Z -> X -> Y; Z -> Y [dir=both, style=dashed] }",
        'digraph { subgraph cluster_0 { edge [dir="both"]; Z -> Y } "Z":e -> X:w; Y -> X [dir=back] }',
        'digraph { U [observed="no"]; U -> {Z Y}; Z -> X; X -> Y [label="a -- b }"]; }',
        "digraph { 0 [label=Z]; 1 [label=X]; 2 [label=Y]; edge [dir=both]; 0 -> 1 -> 2 [arrowtail=none]; 0 -> 2 }",
        "dag { Z -> X [beta=-1e-3] X -> Y [beta=+.5] Z <-> Y [beta=2.5E+2] }",
        'digraph { Z -> X -> Y; Z -> Y [dir=both]; Y -> Z [style=invis]; Z -> Y [style="bold, invis"] }',
        'digraph { Z -> X -> Y; Z -> Y [dir=both]; Z -> Y [color="transparent"] }',
        "digraph { {edge [style=invis]; gap [style=invis]; Y -> gap -> Z} Z -> X -> Y; Z -> Y [dir=both] }",
        "digraph { edge [style=invis]; Y -> X; Z -> X -> Y [style=solid]; Z -> Y [dir=both, style=dashed] }",
        "digraph { subgraph cluster { style=invis; Z -> X } X -> Y; Z -> Y [dir=both] }",
        'digraph { Z -> X -> Y [dir=""]; Z -> Y ["dir"="both"]; Y -> X ["style"=invis]; X -> Z [color="#FF000000"] }',
        "digraph { subgraph s { edge [dir=both] } subgraph t { Z } subgraph s { Z -> Y } subgraph t {} -> X -> Y }",
        "strict digraph { Z -> X -> Y; Z -> Y; Z -> Y [dir=both]; edge [dir=none]; Z -> X }",
        "STRICT graph { edge [dir=forward]; Z -- X -- Y; X -- Z; Z -- Y; Y -- Z [dir=both] }",
        "digraph { Z -> X -> Y; Z -> Y [key=k]; Z -> Y [key=k, dir=both] }",
        'digraph { <Z> -> X; "X" -> <Y>:w [label=<a -- <b>{b</b>>]; Z -> Y [dir=<both>] }',
        r'digraph { node [label="\N"]; 1 [label=<<i>Z</i>>]; 1 -> X -> Y; 1 -> Y [dir=both] }',
        f'graph [ {GML_CHAIN} edge [ source 0 target 2 dir "both" ] ]',
        f'Creator "yFiles"\nVersion 2.2\ngraph\n[ {GML_CHAIN}\n'
        'edge [ source 0 target 2 graphics [ sourceArrow "standard" targetArrow "standard" ] ] ]',
        f'graph[{GML_CHAIN} node[id "U" observed "no"] edge[source "U" target 0] edge[source "U" target 2]]',
    ],
)
def test_spellings_of_the_front_door(text, tmp_path):
    (tmp_path / "graph.txt").write_bytes(text.encode())
    assert ADMG.parse(text) == as_graph(tmp_path / "graph.txt") == FRONT_DOOR


@pytest.mark.parametrize(
    "text",
    ["A -- B", "pdag { B -- A }", "graph { A -- B }", "digraph { A -> B [dir=none] }"],
)
def test_undirected_edges_need_a_partial_graph(text):
    assert PartialGraph.parse(text).undirected_edges == (("A", "B"),)
    with pytest.raises(GraphError, match='"A -- B" has no direction'):
        ADMG.parse(text)


@pytest.mark.parametrize(
    "name", ["blood pressure", "LDL-C", "âge", "体重", "weight (kg)", "Crohn's", "graph", "dag", "mg/dL", "2020", "o-x"]
)
def test_everyday_names_need_no_quotes(name):
    assert ADMG.parse(f"{name}->y\nx -> {name}").nodes == ("x", name, "y")


def test_names_that_look_the_same_are_one_node_unless_escaped():
    assert ADMG.parse("a\u0302ge -> blood  pressure; \u00e2ge <-> blood\u00a0pressure").nodes == (
        "âge",
        "blood pressure",
    )
    exact = ADMG(["a\u0302ge", "\u00e2ge", "a\u00a0b", "a  b"])
    assert ADMG.parse(exact.to_text()) == exact


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.text(min_size=1) | st.lists(st.sampled_from(PIECES), min_size=1).map("".join), min_size=6, unique=True)
)
def test_any_names_round_trip(names):
    a, b, c, d, *columns = names
    graph = ADMG([d], [(a, b)], [(b, c)], {c: columns})
    assert ADMG.parse(graph.to_text()) == graph
    assert ADMG.parse(ADMG([a]).to_text()).nodes == (a,)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_is_read_or_refused(text):
    try:
        graph = PartialGraph.parse(text)
    except GraphError:
        return
    assert PartialGraph.parse(graph.to_text()) == graph


def test_what_networkx_writes_is_read_back(tmp_path):
    dag = nx.DiGraph([("âge", "blood pressure"), ("blood pressure", "y"), ("âge", "y")])
    nx.write_gml(dag, tmp_path / "g.gml")
    (tmp_path / "g.dot").write_text(nx.nx_pydot.to_pydot(dag).to_string(), encoding="utf-8")
    assert as_graph(tmp_path / "g.gml") == as_graph(tmp_path / "g.dot") == ADMG(directed=dag.edges)


def test_projecting_latents_keeps_every_separation():
    rng = np.random.default_rng(0)

    def dag_of(graph):
        dag = nx.DiGraph([*graph.directed_edges, *((edge, end) for edge in graph.bidirected_edges for end in edge)])
        dag.add_nodes_from(graph.nodes)
        return dag

    for _ in range(25):
        full = random_graph(rng, 8, 0.25, 0.08)
        observed = {f"V{index}" for index in range(5)}
        projected = ADMG.parse(f"dag {{ {full.to_text()} V5 [latent] V6 [latent] V7 [latent] }}")
        assert set(projected.nodes) == observed
        assert all(projected.ancestors(node) == full.ancestors(node) & observed for node in observed)
        for a, b, c in combinations(projected.nodes, 3):
            for held in (set(), {c}, observed - {a, b}):
                assert nx.is_d_separator(dag_of(projected), a, b, held) == nx.is_d_separator(dag_of(full), a, b, held)


@pytest.mark.parametrize(
    "line",
    [
        *("A ->", "-> B", "A -> -> B", "A - B", "A > B", "A => B", "A - > B", "A <- > B", "A \u2014 B", "A o-> B"),
        *("A, B -> C", "A,B", "A\tB", "A -> B#note", '"A -> B', "'A' -> B", "1. A -> B", "- A -> B", "Edges:", "y ~ x"),
        *("A -> A", "A <-> A", "g =", "g = a,", "g = x1, ..., x9", "g = a -> b", '"" -> B', "A -> B // note"),
    ],
)
def test_an_ambiguous_line_is_named(line):
    with pytest.raises(GraphError, match=r"^Line 3 "):
        ADMG.parse(f"# graph\nP -> Q\n{line}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("C -> A; B -> C; A -> B; C -> D", "cycle: A -> B, B -> C, C -> A"),
        ("dag { U [latent] A -> U -> A }", "cycle: A -> U, U -> A"),
        ("# nothing", "no observed variable"),
        ("g = a, b; h = b, c", '"b" is in both "g" and "h"'),
        ("g = a, b; a -> y", '"a" is both a node and a column'),
        ("g = a, b\ng = a, c", "listed twice"),
        ("dag {\nA -> B\nblood-pressure -> B }", "Line 3 of the dagitty code"),
        ("dag { A -> B", "ends too early"),
        ("dag { A -> B } C -> D", "'C' is unexpected"),
        ("dag { A -> U [latent] }", "line of its own"),
        ("dag { S [selected] A -> S }", "Selection bias"),
        ("mag { A -> B }", "not direct causes"),
        ("pdag { U [latent] A -- U }", "touches an unobserved variable"),
        ("digraph {\nA -> B\nA <-> B }", 'Line 3: a DOT digraph has no "<->"'),
        ("digraph { A <- B; C -> D }", 'has no "<-"'),
        ("digraph {\nblood-pressure -> B }", "Line 2 is not valid DOT"),
        ("digraph {\nA -- B }", 'Line 2: a DOT digraph has no "--"'),
        ("digraph { A -> B } digraph { B -> C }", "several graphs"),
        ("digraph { A -> B [dir=both, arrowtail=odot] }", "drawn ambiguously"),
        ("digraph { A -> B [dir=none, style=dashed] }", "drawn ambiguously"),
        ("digraph { subgraph cluster { A B } C -> A [lhead=cluster] }", 'the whole of "cluster"'),
        ("digraph { U [style=invis]; U -> {A B} }", 'invisible node "U"'),
        ('graph [ node [ id 0 label "A" ] node [ id 1 label "A" ] ]', 'both called "A"'),
        ("graph [ node [ id 0 ] edge [ source 0 target 5 ] ]", "GML can't be read"),
        (None, "not a NoneType"),
    ],
)
def test_mistakes_are_explained(text, message):
    with pytest.raises(GraphError, match=message):
        ADMG.parse(text)


def test_limits():
    for text, message in [
        ("\n".join(f"v{index}" for index in range(1001)), "limit of 1,000 nodes"),
        ("\n".join(f"v{a} -> v{b}" for a, b in combinations(range(201), 2)), "limit of 20,000 edges"),
        ("A -> B\n" * 300_000, "limit of 2,000,000 characters"),
        ("digraph {" + "A -> B\n" * 20_000 + "}", "limited to 100,000 characters"),
        ("digraph " + "{" * 30 + "A" + "}" * 30, "4 levels of braces"),
        ("dag " + "{" * 5000, "nested too deeply"),
    ]:
        with pytest.raises(GraphError, match=message):
            ADMG.parse(text)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.txt", "âge -> y".encode("cp1252"), "g.txt is not UTF-8"),
        ("g.txt", "x -> y".encode("utf-16"), "g.txt is not UTF-8"),
        ("g.txt", b"x ->", "g.txt: Line 1"),
        ("g.dot", b"digrph { x -> y }", "g.dot: Line 1 is not valid DOT"),
    ],
)
def test_file_errors_name_the_file(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GraphError, match=message):
        as_graph(tmp_path / name)
