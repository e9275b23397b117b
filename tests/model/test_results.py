import io
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from histovote.cli.result_lines import csv_lines
from histovote.errors import ModelError, UsageError
from histovote.model.model import Model
from histovote.model.results import Result
from tests.synthetic import CLASSES, make_mosaic, make_tile, write_dataset, write_version


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return sorted(map(str, write_dataset(tmp_path_factory.mktemp("tiles"), 1).rglob("*.png")))


@pytest.mark.parametrize("grid", [False, True])
def test_the_frame_is_the_commands_csv(model, paths, grid):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    results = model.predict([*paths, make_mosaic([["tumor", "stroma"]]), noise, "missing.png"], grid=grid)
    header, lines = csv_lines(model.classes, grid)
    frame, printed = results.to_frame(), pd.read_csv(io.StringIO("\n".join([header, *map(lines, results)])))
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(frame.to_csv(index=False))), printed)
    assert frame["prob_tumor"].dtype == float and frame["label"].isna().equals(printed["label"].isna())
    assert results.labels.tolist() == [*CLASSES, None, None, None]
    assert results.verdicts[-3:].tolist() == ["mixed", "rejected", None]
    assert results.probabilities[:4].argmax(1).tolist() == [0, 1, 2, 3] and np.isnan(results.probabilities[-2:]).all()


def test_results_are_still_a_list_and_pandas_gives_each_field_a_column(model, paths):
    results = model.predict(paths)
    assert isinstance(results, list) and results == list(model.stream(paths)) == pickle.loads(pickle.dumps(results))
    assert results[1:3].to_frame()["label"].tolist() == ["stroma", "lympho"]
    frame = pd.DataFrame(results)
    assert set(frame) == set(Result.model_fields) and frame["label"].tolist() == list(CLASSES)
    assert model.predict([]).to_frame().shape == (0, 20) and model.predict([]).probabilities.shape == (0, 4)


@pytest.mark.parametrize(
    "given",
    [
        np.array,
        pd.Series,
        lambda paths: pd.Series(paths).to_numpy(),
        lambda paths: pd.DataFrame({"id": range(4), "path": paths}),
        lambda paths: pd.DataFrame({"file": paths}),
        lambda paths: paths[0].rsplit("/", 2)[0],
        lambda paths: [path.rsplit("/", 1)[0] for path in paths],
    ],
)
def test_paths_may_come_in_arrays_tables_and_folders(model, paths, given):
    assert model.predict(given(paths)) == model.predict(paths)


def test_a_tables_rows_keep_their_index_and_an_empty_cell_or_folder_fails_alone(model, paths, tmp_path):
    table = pd.DataFrame({"path": [*paths[:2], None, str(tmp_path)]}, index=[7, 3, 9, 1])
    results = model.predict(table)
    assert table.join(results.to_frame())["status"].tolist() == ["ok", "ok", "error", "error"]
    assert results[1:].to_frame().index.tolist() == [3, 9, 1]
    with pytest.raises(UsageError, match="no column `path`"):
        model.predict(pd.DataFrame({"a": paths, "b": paths}))


def test_names_stay_text_in_a_notebook(tmp_path):
    write_version(tmp_path / "model", organ="<b>colon", metrics={"caveats": ["<i>Mind."]})
    Image.fromarray(make_tile()).save(tmp_path / "<u>.png")
    model = Model.open(tmp_path / "model", "cpu")
    shown = model._repr_html_() + model.predict(tmp_path / "<u>.png")._repr_html_()
    assert all(text in shown for text in ("&lt;b&gt;colon", "&lt;i&gt;Mind.", "&lt;u&gt;.png", "1 confident"))


def test_a_model_pickles_by_reference(model, paths, tmp_path):
    pickled = pickle.dumps(model)
    assert len(pickled) < 500
    pickle.loads(pickled).close()
    assert pickle.loads(pickled).predict(paths) == model.predict(paths)

    write_version(tmp_path / "model")
    pickled = pickle.dumps(Model.open(tmp_path / "model", "cpu"))
    shutil.rmtree(tmp_path / "model")
    write_version(tmp_path / "model", organ="another")
    with pytest.raises(ModelError, match="not the one that was pickled"):
        pickle.loads(pickled)
