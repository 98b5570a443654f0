import gzip
import json
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.connectome.build import Options, build_graph
from nightloop.connectome.cells import signs_of
from nightloop.connectome.graph import ROLES, merged, read_graph, write_graph
from nightloop.connectome.shuffle import shuffled
from nightloop.connectome.synthetic import synthetic
from nightloop.errors import InputError, NightloopError
from nightloop.models.specs.frame import WIRING
from tests.support import shared_wiring

A, B, C = (720575940603464672 + step for step in range(3))  # one float64
CLEAN = f"pre,post,weight\n{A},{B},2\n{C},{A},5\n{A},{B},1\n{B},{B},9\n"


def edges_of(graph):
    return set(zip(graph.ids[graph.pre].tolist(), graph.ids[graph.post].tolist(), graph.counts.tolist(), strict=True))


def built(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return build_graph(path, Options(**options))


LARVA = {
    "neurons": 2952,
    "edges": 110_140,
    "largest_in_degree": 209,
    "without_input": 58,
    "port_cells": [430, 400],
    "sign": {"excitatory": 2814, "inhibitory": 110, "modulatory": 28},
    "roles": {"PN": 206, "KC": 144, "MBON": 48, "APL": 2},
    "PN-KC": 836,
    "KC-MBON": 3032,
    "signs": "assumed: LN -1, MBIN 0, all others +1",
}
PUBLISHED = {
    "larva_winding2023": LARVA,
    "larva_winding2023/Supplementary-Data-S1.zip": LARVA,
    "larva_winding2023/edges.csv.gz": {"neurons": 2952, "edges": 110_140, "signs": "assumed: all +1"},
    "flywire783_mb": {
        "neurons": 2935,
        "edges": 25_080,
        "synapses": 319_706,
        "roles": {"PN": 124, "KC": 2597, "MBON": 48, "APL": 1},
        "sign": {"excitatory": 2746, "inhibitory": 24, "modulatory": 165},
        "pathway": {"PN-KC": 9841, "KC-MBON": 7485, "APL-KC": 2586, "KC-APL": 2596},
    },
    "hemibrain121_mb": {
        "neurons": 2411,
        "edges": 108_875,
        "synapses": 722_377,
        "roles": {"PN": 119, "KC": 1919, "MBON": 57, "APL": 1},
        "pathway": {"PN-KC": 11_479, "KC-MBON": 30_386, "APL-KC": 0, "KC-APL": 1919},
        "notes": ["It has no APL→KC edges, so KC→APL stands in for them."],
    },
    "flywire783_codex": {
        "neurons": 139_255,
        "port_cells": [19_300, 1491],
        "sign": {"excitatory": 82_298 + 19_658, "inhibitory": 19_605 + 16_017, "modulatory": 1021 + 584 + 72},
        "roles": {"PN": 685 + 2, "KC": 5177, "MBON": 96, "APL": 0},
    },
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_counts(tmp_path, cli, name):
    report = json.loads(cli(tmp_path, "connectome", "inspect", shared_wiring(name), "--json"))
    assert {key: (report | report["pathway"])[key] for key in PUBLISHED[name]} == PUBLISHED[name]


def test_the_rules_find_each_cells_published_role():
    folder = shared_wiring("flywire783_mb")
    graph, table = built(folder), pyarrow.csv.read_csv(folder / "neurons.csv").to_pydict()
    found = dict(zip(graph.ids.tolist(), (ROLES[role] or "DAN" for role in graph.role), strict=True))
    assert found == dict(zip(table["root_id"], table["role"], strict=True))


@pytest.fixture
def mirror(tmp_path):
    def serve(folder):
        handler = partial(SimpleHTTPRequestHandler, directory=folder)
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    servers = []
    yield serve
    for server in servers:
        server.shutdown()


def test_get_checks_builds_and_credits(tmp_path, cli, mirror):
    folder = shared_wiring("larva_winding2023")
    said = cli(tmp_path, "connectome", "get", "Larva", "--mirror", mirror(folder))
    assert all(words in said for words in ("Winding", "CC BY", "assumed", "task.wiring: larva"))
    assert read_graph(tmp_path / "wiring" / "larva.graph").about.id == built(folder).about.id
    assert (tmp_path / "wiring" / ".gitignore").read_text() == "*\n"


def test_get_refuses_what_is_not_the_release(tmp_path, cli, mirror):
    (tmp_path / "Supplementary-Data-S1.zip").write_text("a login page")
    for name in ("connections", "neurons", "classification", "consolidated_cell_types"):
        (tmp_path / f"{name}.csv.gz").write_bytes(
            gzip.compress((CLEAN if name == "connections" else "id,x\n").encode())
        )
    for name, message in [("larva", "SHA-256"), ("flywire", "3 neurons and 2 edges, which are not flywire's")]:
        with pytest.raises(NightloopError, match=message):
            cli(tmp_path, "connectome", "get", name, "--mirror", mirror(tmp_path))
    assert not list(tmp_path.glob("wiring/*.graph"))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";") + ";;\n\n",
        CLEAN.replace(",", "\t").upper(),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", " "),
        "Synapses from left to right, 2026\n\n" + CLEAN,
        "# a comment\n" + CLEAN.partition("\n")[2],
        CLEAN.replace("pre,post,weight", "Pre Root ID,Post Root ID,Syn Count").replace(",5", ',"5.0"'),
        CLEAN.replace("\n", ",,\n"),
        f",{A},{B},{C}\n{A},0,3,0\n{B},0,9,0\n{C},5,0,0\n",
    ],
)
def test_an_edge_list_as_people_save_it(tmp_path, text):
    assert edges_of(built(tmp_path / "edges.csv", text)) == {(A, B, 3), (C, A, 5)}


def test_every_format_gives_one_graph_and_pairs_are_summed_before_the_threshold(tmp_path):
    expected, table = built(tmp_path / "e.csv", CLEAN).about.id, pyarrow.csv.read_csv(tmp_path / "e.csv")
    pyarrow.feather.write_feather(table, tmp_path / "e.feather", chunksize=1)
    pyarrow.parquet.write_table(table, tmp_path / "e.parquet")
    (tmp_path / "e.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert {built(path).about.id for path in tmp_path.iterdir()} == {expected}
    assert [len(built(tmp_path / "e.csv", min_weight=least).pre) for least in (3, 4)] == [2, 1]
    assert len(built(tmp_path / "worm.csv", "Source,Target,Weight,Type\nI1L  ,I2L ,10,x\nI2L,I1L,1,x\n").ids) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("pre,post,weight\n7.20576E+17,7.20577E+17,1\n", "has been rounded"),
        ("pre,post,weight\n" + "".join(f"7205759406034{n}000,1,1\n" for n in range(10, 20)), "has been rounded"),
        (CLEAN + "Total,,17\n", "is a name|is empty"),
        (CLEAN + f"{A},{B},-1\n", "no count of synapses"),
        (CLEAN + f"{A},{B},many\n", "'many'"),
        (CLEAN + f"{A},{B},\n", "a count is empty"),
        (CLEAN + f"{A},{B},NaN\n", "nan is no count of synapses. Write the count"),
        (CLEAN + f"{A},{B},1.234\n", "1.234 may be thousands"),
        (CLEAN + f"{A},{B}\n", "Expected 3 columns"),
        ("pre,post,strength\n1,2,3\n", "Name it with --weight"),
        ("a,b,c\n1,2,3\n", "--pre and --post"),
        ("pre,post,Pre\n1,2,3\n", "two columns|--weight"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "no edges"),
        (",1,2\n", "has no rows"),
        (",1,2,\n1,0,3,\n2,4,0,5\n", "the last column has counts, but no id"),
        (",1,n/a\n1,0,3\n2,4,0\n", "a number for each neuron"),
        ("pre,post\nAVAL,AVBR\nAVBR,AVAL\0\n", "has a control character"),
        ("pre,post\nAVAL,AVBR\nAVBR,Aval\n", "'AVAL' and 'Aval' differ only in letter case"),
        ("pre,post\nPN\u00e9,KC\nKC,PNe\u0301\n", r"'PN\\xe9' and 'PNe\\u0301' differ only in their Unicode form"),
        ("pre,post\nKC\u00b5,PN\nKC\u03bc,PN\n", "differ only in their Unicode form"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        built(tmp_path / "edges.csv", content)


@pytest.mark.parametrize("content", [",1,2\n1,0,3\n2,4,0\n", ",1,2,\n1,0,3,\n2,4,0,\n", ",1,2\n1,0,3\n,,\n2,4,0\n,,\n"])
def test_a_matrix_may_have_empty_rows_and_a_last_separator(tmp_path, content):
    assert edges_of(built(tmp_path / "matrix.csv", content)) == {(1, 2, 3), (2, 1, 4)}


@pytest.mark.parametrize("counts", [("1.234", "5.000"), ("1.234", "0.5", "2"), ("0.125", "3")])
def test_fractions_that_cannot_be_thousands_are_read(tmp_path, counts):
    graph = built(
        tmp_path / "e.csv", "pre,post,weight\n" + "".join(f"{n},9,{count}\n" for n, count in enumerate(counts))
    )
    assert graph.counts.tolist() == pytest.approx(list(map(float, counts)))


@pytest.mark.parametrize("content", ["", "root_id,nt_type\n", f"cell,nt_type\n{A},GABA\n"])
def test_a_table_of_neurons_is_never_passed_over(tmp_path, content):
    (tmp_path / "neurons.csv").write_text(content)
    with pytest.raises(InputError, match=r"neurons\.csv lists no neurons"):
        built(tmp_path / "edges.csv", CLEAN, neurons=[tmp_path / "neurons.csv"])


def test_a_table_of_neurons_must_spell_their_names_as_the_edges_do(tmp_path):
    (tmp_path / "neurons.csv").write_text("id,nt_type\naval,GABA\n")
    with pytest.raises(InputError, match="differ only in letter case"):
        built(tmp_path / "edges.csv", "pre,post\nAVAL,AVBR\n", neurons=[tmp_path / "neurons.csv"])


def test_long_ids_in_a_float_column_are_refused(tmp_path):
    pyarrow.parquet.write_table(pa.table({"pre": [float(A)], "post": [1.0]}), tmp_path / "e.parquet")
    with pytest.raises(InputError, match="has been rounded"):
        built(tmp_path / "e.parquet")


def test_malecns_columns(tmp_path):
    def write(name, **columns):
        pyarrow.feather.write_feather(pa.table(columns), tmp_path / f"{name}-male-cns-v1.0-minconf-0.5.feather")

    write("connectome-weights", body_pre=[1, 2, 3, 4, 9, 5], body_post=[2, 3, 4, 1, 1, 5], weight=[1, 2, 3, 4, 5, 6])
    with pytest.raises(InputError, match="mostly fragments"):
        built(tmp_path)
    classes = ["cb_sensory_tbc", "cb_intrinsic", "cb_intrinsic", "descending_neuron", "cb_intrinsic", None]
    types = pa.array(["DA1_lPN", "KCg-m", "MBON01", None, "SEZ_PN", "APL"]).dictionary_encode()
    write("body-annotations", bodyId=[1, 2, 3, 4, 5, 9], superclass=classes, type=types)
    transmitters = ["histamine", "acetylcholine", "unclear", "dopamine"]
    write("body-neurotransmitters", body=[1, 2, 3, 4], predicted_nt=["dopamine"] * 4, consensus_nt=transmitters)
    graph = built(tmp_path)
    assert (graph.ids.tolist(), graph.sign.tolist(), graph.role.tolist()) == ([1, 2, 3, 4], [-1, 1, 1, 0], [1, 2, 3, 0])
    assert (graph.inputs.tolist(), graph.outputs.tolist()) == ([1, 0, 0, 0], [0, 0, 0, 1])
    assert graph.signs == "from the neurons' consensus_nt, with 1 unknown taken as +1"


def test_signs_from_the_edges_and_from_a_wholebrain_file(tmp_path):
    graph = built(tmp_path / "e.csv", "pre,post,weight,nt_type\n1,2,1,ACH\n1,3,4,GABA\n2,3,1,DA\n")
    assert graph.sign.tolist() == [-1, 0, 1]
    arrays = {"pre": [0, 2], "post": [1, 1], "weight": [0.25, 0.75], "sign": [-1.0, 1, 0], "neuron_ids": [A, B, C]}
    np.savez_compressed(tmp_path / "wholebrain.npz", **arrays, meta="{}")
    graph = built(tmp_path / "wholebrain.npz")
    assert (edges_of(graph), graph.sign.tolist()) == ({(A, B, 0.25), (C, B, 0.75)}, [-1, 1, 0])
    np.savez(tmp_path / "wholebrain.npz", **arrays | {"post": [1, 3]})
    with pytest.raises(InputError, match=r"not a wholebrain\.npz"):
        built(tmp_path / "wholebrain.npz")


def test_caps_keep_the_cells_of_highest_degree(tmp_path):
    (tmp_path / "n.csv").write_text("id,type\n1,uPN\n2,KC\n3,KC\n4,MBON\n")
    graph = built(tmp_path / "e.csv", "1,3\n3,4\n1,2\n", neurons=[tmp_path / "n.csv"], mushroom_caps=(9, 1, 9))
    assert [ROLES[role] for role in graph.role] == ["PN", "", "KC", "MBON"]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(1, 9)), min_size=1))
def test_merging_is_a_dense_sum_without_its_diagonal(rows):
    (pre, post, counts), dense = np.array(rows).T, np.zeros((6, 6))
    np.add.at(dense, (post, pre), counts * (pre != post))
    expected = (*np.nonzero(dense)[::-1], dense[dense > 0])
    assert [array.tolist() for array in merged(pre, post, counts, 6)] == [array.tolist() for array in expected]


@settings(max_examples=5)
@given(st.integers(0, 99))
def test_a_shuffle_keeps_degrees_and_signs_and_repeats_by_seed(tmp_path_factory, seed):
    graph = synthetic(300, 2000, seed)
    control = shuffled(graph, seed)
    for ends, weights in [("pre", None), ("post", None), ("pre", "counts")]:
        before, after = (np.bincount(getattr(g, ends), weights and g.counts) for g in (graph, control))
        assert before.tolist() == after.tolist()
    assert len(edges_of(control) & edges_of(graph)) < 0.2 * len(graph.pre)
    assert shuffled(graph, seed).about.id == control.about.id != shuffled(graph, seed + 1).about.id
    write_graph(control, path := tmp_path_factory.mktemp("graph") / "x.graph")
    assert (read_graph(path).sign == graph.sign).all()  # and reading it refuses loops and repeats
    assert "SYNTHETIC" in read_graph(path).about.label


def test_the_synthetic_graph_has_the_size_that_settings_assume():
    assert synthetic().about.sizes == {name: field.default for name, field in WIRING.items()}


def test_a_corrupt_graph_is_refused(tmp_path):
    graph, path = synthetic(300, 2000), tmp_path / "x.graph"
    write_graph(graph, path)
    whole = path.read_bytes()
    for content in [b"", whole[:100], whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], b"\xff" * 99]:
        path.write_bytes(content)
        with pytest.raises(InputError, match="not a whole graph file"):
            read_graph(path)
    for change in [{"pre": graph.pre + 1000}, {"post": graph.post[::-1]}, {"counts": graph.counts * np.nan}]:
        write_graph(replace(graph, **change), path)
        with pytest.raises(InputError, match="not a whole graph file"):
            read_graph(path)
    path.write_bytes(whole.replace(b'"format":"1"', b'"format":"2"'))
    with pytest.raises(InputError, match="newer nightloop"):
        read_graph(path)


def test_transmitters_as_people_type_them():
    typed = pa.array(["GABAergic", " Glu ", "−1", "Cholinergic", "5-HT", "unclear", ""])
    np.testing.assert_array_equal(signs_of(typed), [-1, -1, -1, 1, 0, np.nan, np.nan])
    for slip in ("GABBA", "glutmate", "inhibtory"):
        with pytest.raises(InputError, match="Did you mean"):
            signs_of(pa.array(["ach", slip]))
