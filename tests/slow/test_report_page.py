"""The report in a browser. The runs are real ones, on the HIP double, where a smaller workgroup is faster."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from specmgr.commands.report import report
from specmgr.store import Store

from support.models import language_model, matmul, write
from support.paths import NO_REFERENCE, ROOT
from support.stored_runs import HOSTILE, add_run, from_fixture, searched

UNITS = {"µs": 1, "us": 1, "ms": 1e3, "s": 1e6}
MODEL = language_model(head=f"lm_head.{HOSTILE}")
BRIEF = ("--target", "gfx942", "--search", "random", "--rep", "10", "--warmup", "1", "-j2")


@dataclasses.dataclass
class Run:
    """What `specmgr tune` printed, what it stored, and its page."""

    summary: str
    progress: str
    result: dict
    trials: list
    html: str

    def trials_of(self, dispatch):
        return [trial for trial in self.trials if trial["dispatch"] == dispatch["name"]]


@pytest.fixture(scope="module")
def tuned(rocm_double, tmp_path_factory):
    def run(text, *arguments, **double):
        folder = tmp_path_factory.mktemp("run")
        settings = {f"DOUBLE_{name.upper()}": value for name, value in double.items()}
        settings |= {"ROCM_PATH": str(rocm_double), "XDG_CACHE_HOME": str(folder), "COLUMNS": "200"}
        settings["PYTHONPATH"] = os.pathsep.join([str(NO_REFERENCE), str(ROOT)])
        files = (write(folder, text).name, "--db", "trials.db", "--report", "report.html")
        command = [sys.executable, "-m", "specmgr", "tune", *files, *BRIEF, *arguments]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | settings, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stderr
        with Store(folder / "trials.db") as store:
            [stored] = store.runs()
        trials = json.loads(report(folder / "trials.db", format="json"))["trials"]
        html = (folder / "report.html").read_text(encoding="utf-8")
        return Run(done.stdout, done.stderr, stored.result, trials, html)

    return run


@pytest.fixture(scope="module")
def timed(tuned):
    """The layers are tuned, with candidates that are wrong and candidates that crash. The head is left out."""
    arguments = ("--only", "*_dispatch_0_*", "--trials", "32", "--knob", "threads=64,128,256,512")
    return tuned(MODEL, *arguments, "--no-triton", kernels="128,wrong;512,fault")


@pytest.fixture(scope="module")
def compiled_only(tuned):
    return tuned(
        (ROOT / "examples/layer.mlir").read_text(), "--compile-only", "--trials", "40", "--max-spill", "100"
    )


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    sync_api = pytest.importorskip("playwright.sync_api")
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_api.sync_playwright() as playwright:
        as_root = os.geteuid() == 0  # Chromium's sandbox does not start then.
        yield playwright.chromium.launch(executable_path=chromium, args=flags, chromium_sandbox=not as_root)


@pytest.fixture
def open_page(browser, tmp_path):
    """Open a page with no network. It must ask for nothing, and report no error."""
    complaints, file = [], tmp_path / "page.html"
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])

    def opened(html, width=1280, fragment=""):
        file.write_text(html, encoding="utf-8")
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 720})
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith(file.as_uri()) or complaints.append(request.url)
        )
        page.goto(file.as_uri() + fragment)
        return page

    yield opened
    context.close()
    assert not complaints


def times_us(text):
    return [float(number) * UNITS[unit] for number, unit in re.findall(r"([\d.]+)\s(µs|us|ms|s)\b", text)]


def assert_figures_agree(text, expected):
    """The text has a before, an after and their ratio, which lies within the interval."""
    before, after = times_us(text)[:2]
    ratio = float(re.search(r"([\d.]+)[x×]", text)[1])  # noqa: RUF001
    low, high = map(float, re.search(r"(\d+\.\d\d)[-–](\d+\.\d\d)", text).groups())  # noqa: RUF001
    assert before / after == pytest.approx(ratio, rel=0.015) and low <= ratio <= high
    assert (ratio, low, high) == pytest.approx((expected["speedup"], *expected["interval"]), abs=0.0051)


def copied(page, where):
    page.locator(f"{where} button").first.click()
    page.wait_for_selector(f"{where} button:text-is('Copied')")
    return page.evaluate("navigator.clipboard.readText()")


def dots(page, chart, name):
    """Return the dots of a chart that have this name in its legend."""
    names = page.eval_on_selector(
        f"#{chart} .chart", "chart => chart.data.filter(t => t.x.length).map(t => t.name)"
    )
    return page.locator(f"#{chart} .scatterlayer .trace").nth(names.index(name)).locator(".point")


def click(page, dot):
    """Plotly reads the mouse from a layer above its dots, and only reports a click on a dot that is hovered."""
    dot.scroll_into_view_if_needed()
    box = dot.bounding_box()
    page.mouse.move(0, 0)
    page.evaluate("document.querySelectorAll('.js-plotly-plot').forEach(chart => Plotly.Fx.unhover(chart))")
    page.wait_for_selector(".hovertext", state="detached")
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_selector(".hovertext", state="attached")
    page.mouse.down()
    page.mouse.up()


def configs_behind_the_dots(page, chart):
    """Click each spot. Where several dots share one, each click shows the next."""
    shown, all_dots = set(), page.locator(f"#{chart} .scatterlayer .point").all()
    for dot in {dot.get_attribute("transform"): dot for dot in all_dots}.values():
        clicks, there = 0, 1
        while clicks < there:
            click(page, dot)
            shown.add(page.locator("#config pre").first.inner_text())
            stacked = re.search(r"of (\d+) at that spot", page.text_content("#stacked"))
            clicks, there = clicks + 1, int(stacked[1]) if stacked else 1
    return shown


def wait_for_dispatch(page, name):
    """Wait until the dispatch is shown, with its name on the screen."""
    page.wait_for_function(
        """name => {
            const heading = document.getElementById("name"), box = heading.getBoundingClientRect();
            return heading.textContent === name && box.top >= 0 && box.bottom < innerHeight;
        }""",
        arg=name,
    )


def test_the_terminal_the_json_and_the_page_agree_on_the_whole_model(timed, open_page):
    page, model = open_page(timed.html), timed.result["model"]
    assert model["baseline_us"] / model["tuned_us"] == pytest.approx(model["speedup"])
    assert_figures_agree(re.search(r"Model: .*", timed.summary)[0], model)
    assert_figures_agree(page.inner_text("#whole"), model)
    layers = timed.result["dispatches"][0]
    gain = {"speedup": layers["baseline_us"] / layers["best_us"], "interval": layers["interval"]}
    assert_figures_agree(page.inner_text("#facts"), gain)
    assert model["outputs_match"] is True
    for text in (timed.summary, page.inner_text("#check")):
        assert "utputs match the untuned model's, on 1 synthetic input, 3 synthetic weights" in text
    assert copied(page, "#apply") == timed.result["command"] and timed.result["command"] in timed.summary


def test_the_live_speedup_counts_the_head_that_was_left_out(timed):
    """The layers go from 168 to 72 us, and the head stays at 84."""
    speedups = list(map(float, re.findall(r"whole model about ([\d.]+)x by quick timings", timed.progress)))
    assert speedups and 1 < max(speedups) <= (168 + 84) / (72 + 84)


def test_each_dispatch_is_tied_to_its_line_and_its_weights_which_stay_text(timed, open_page):
    lines = [number for number, line in enumerate(MODEL.splitlines(), 1) if "linalg.matmul" in line]
    layers, head = timed.result["dispatches"]
    assert (layers["source"], layers["weights"]) == (
        f"model.mlir:{lines[0]}",
        ["layers.0.weight", "layers.1.weight"],
    )
    page = open_page(timed.html)
    for label in (f"model.mlir:{lines[0]}, layers.*.weight", f"model.mlir:{lines[2]}, lm_head.{HOSTILE}"):
        assert all(
            label in text for text in (timed.summary, page.inner_text("#list"), page.inner_text("#bars"))
        )
    page.locator("#list a").last.click()
    wait_for_dispatch(page, head["name"])
    assert head["source"] in page.inner_text("#facts") and HOSTILE in page.inner_text("#facts")
    assert page.locator("img").count() == 0


def test_what_is_left_ends_the_summary_and_is_on_the_page(timed, open_page):
    left, page = timed.result["remaining"], open_page(timed.html)
    shares = [left[part] for part in ("tuned", "untuned", "skipped", "outside_kernels")]
    assert sum(shares) == pytest.approx(1) and shares[0] / shares[2] == pytest.approx(72 / 84, rel=0.01)
    for text in (timed.summary.partition("Left:")[2], page.inner_text("#left")):
        assert list(map(int, re.findall(r"(\d+)%", text))) == pytest.approx(
            [100 * s for s in shares], abs=0.51
        )
        assert text.count("times its floor") == 2 and left["next_step"] in " ".join(text.split())
    assert "\n1 dispatch was skipped: --only leaves it out\n" in timed.summary


def test_the_roofline_has_each_dispatch_and_leads_to_it(timed, open_page):
    page, layers = open_page(timed.html), timed.result["dispatches"][0]
    assert (dots(page, "roofline", "default").count(), dots(page, "roofline", "tuned").count()) == (2, 1)
    traces = page.eval_on_selector("#roofline .chart", "chart => chart.data.map(t => [t.name, t.x, t.y])")
    assert [
        "tuned",
        [pytest.approx(256 / 6)],
        [pytest.approx(2 * 256**3 / layers["best_us"] / 1e3)],
    ] in traces
    assert "f32 matmul peak" in page.text_content("#roofline .legend")
    click(page, dots(page, "roofline", "tuned"))
    wait_for_dispatch(page, layers["name"])


def test_the_config_table_marks_where_the_winner_differs_and_copies_it(timed, open_page):
    page, layers = open_page(timed.html), timed.result["dispatches"][0]
    rows = {
        cells[0]: cells[1:]
        for cells in (row.split("\t") for row in page.locator("#config tr").all_inner_texts())
    }
    assert rows.pop("knob") == ["default", "winner"] and rows["threads"] == ["256", "64"]
    marked = page.locator("#config .differs td:first-child").all_inner_texts()
    assert marked == [knob for knob, (default, winner) in rows.items() if default != winner] != list(rows)
    assert copied(page, "#config") == layers["config"]


def test_every_dot_leads_to_its_config_and_the_winner_is_marked(timed, open_page):
    page, layers = open_page(timed.html), timed.result["dispatches"][0]
    ran = {trial["config"] for trial in timed.trials_of(layers) if trial["median_us"]}
    assert len(ran) > 5 and configs_behind_the_dots(page, "resources") == ran
    for chart in ("progress", "resources"):
        assert page.locator(f"#{chart} .scatterlayer .point").count() == len(ran)
        assert dots(page, chart, "winner").count() == 1
    click(page, dots(page, "progress", "default"))
    assert page.locator("#config th").all_inner_texts() == ["knob", "default"]
    page.locator("#failures tr", has_text="crash").locator("button").click()
    crashed = {trial["config"] for trial in timed.trials if trial["status"] == "crash"}
    assert page.locator("#config pre").first.inner_text() in crashed


def test_a_run_that_only_compiled_says_so_and_its_dots_lead_to_configs(compiled_only, open_page):
    page, dispatch = open_page(compiled_only.html), compiled_only.result["dispatches"][0]
    assert "--compile-only runs nothing" in page.inner_text("#whole") and "Not compared" in page.inner_text(
        "#check"
    )
    charts = ("model", "roofline", "progress", "resources")
    assert [chart for chart in charts if page.is_visible(f"#{chart}")] == ["resources"]
    built = {t["config"] for t in compiled_only.trials_of(dispatch) if t["status"] in ("compiled", "spills")}
    assert configs_behind_the_dots(page, "resources") == built


def test_a_candidate_that_spilled_is_not_one_that_was_rejected_for_spilling(compiled_only, open_page):
    page, dispatch = open_page(compiled_only.html), compiled_only.result["dispatches"][0]
    statuses = [trial["status"] for trial in compiled_only.trials_of(dispatch) if trial["spill_bytes"]]
    kept, rejected = statuses.count("compiled"), statuses.count("spills")
    assert dots(page, "resources", "spilled").count() == kept > 0
    assert dots(page, "resources", "rejected for spilling").count() == rejected > 0
    assert f"{rejected} rejected for spilling" in page.locator("#list a").first.inner_text()
    assert "spilled" not in page.inner_text("#tiles") + compiled_only.summary


def test_dispatches_are_ranked_by_either_time_and_each_time_is_labelled(timed, open_page):
    page = open_page(timed.html)
    layers, head = (f"#{dispatch['name']}" for dispatch in timed.result["dispatches"])

    def order():
        return [
            [link.get_attribute("href") for link in page.locator(f"#{part} a").all()]
            for part in ("bars", "list")
        ]

    assert order() == [[layers, head]] * 2
    for part in ("bars", "list"):
        assert re.search(r"default 168\.0\sµs.+tuned 72\.0\sµs", page.inner_text(f"#{part} a"), re.DOTALL)
    page.get_by_label("tuned time").check()
    assert order() == [[head, layers]] * 2


def test_a_bar_and_a_link_lead_to_their_dispatch(timed, open_page):
    head = timed.result["dispatches"][1]["name"]
    page = open_page(timed.html)
    for _ in range(2):  # The second click does not change the address.
        page.evaluate("scrollTo(0, 0)")
        page.locator("#bars a").last.locator(".bar i").dispatch_event("click")
        wait_for_dispatch(page, head)
    assert page.url.endswith(f"#{head}")
    page = open_page(timed.html, fragment=f"#{head}")
    wait_for_dispatch(page, head)
    assert page.evaluate("scrollY") > 500


def test_rows_show_their_failures_and_the_filter_finds_them(timed, open_page):
    page, (layers, head) = open_page(timed.html), timed.result["dispatches"]
    assert f"{layers['trials']['crash'] + layers['trials']['wrong_result']} failed" in page.inner_text(
        "#list a"
    )
    cases = {"failed": [layers], " wrong  result ": [layers], "hipError": [layers], "LM_HEAD ": [head]}
    for wanted, expected in (cases | {"  ": [layers, head], "no such": []}).items():
        page.fill("#filter", wanted)
        found = [link.get_attribute("href") for link in page.locator("#list a:visible").all()]
        assert found == [f"#{dispatch['name']}" for dispatch in expected], wanted
        assert page.is_visible("#no-match") == (not expected)
    assert "No dispatch matches" in page.inner_text("#no-match")


def test_one_trial_gets_no_chart_and_the_missing_model_time_gets_a_reason(tuned, open_page):
    run = tuned(matmul(), "--trials", "1")
    page, reason = open_page(run.html), run.result["model"]["reason"]
    assert "1 trial" in page.inner_text("#list") and page.locator("#detail .chart:visible").count() == 0
    assert page.is_visible("#config") and not page.is_visible("#apply")
    assert f"not timed, since {reason}" in " ".join(run.summary.split())
    assert reason in page.inner_text("#whole").lower()


def test_winners_that_change_the_model_s_outputs_are_reported_as_that(tuned, open_page):
    run = tuned(matmul(512, 512, 256), "--trials", "4", "--knob", "threads=64", kernels="64,model-wrong")
    assert run.result["model"]["outputs_match"] is False and run.result["spec"] is None
    for text in (run.summary, open_page(run.html).inner_text("#check")):
        assert "utputs differed with every winner" in text


def test_the_page_has_a_row_for_each_size_and_each_variant(tuned, open_page):
    sizes = ("--at", "128x256", "--at", "512x256:3", "--knob", "threads=128,512", "--trials", "6")
    flags = ("--", "--iree-rocm-specialize-dispatches=false")
    run = tuned(matmul("?", 512, 256), "--pipeline", *sizes, *flags, rows="1")
    page, tried = open_page(run.html), run.result["pipeline"]["tried"]
    rows = page.locator("#sizes tr").all_inner_texts()[1:]
    assert [row.split("\t")[:2] for row in rows] == [["128x256xf16", "25%"], ["512x256xf16", "75%"]]
    for row, size in zip(rows, run.result["sizes"], strict=True):
        assert_figures_agree(row.split("\t", 2)[2], size)
    names = page.locator("#variants td:first-child").all_text_contents()
    assert sorted(names) == sorted(" + ".join(variant["options"]) or "no added options" for variant in tried)
    assert "kernels-for-bounded-sizes" in page.inner_text("#variants .chosen") and "@" in page.inner_text(
        "#apply pre"
    )


def test_no_name_or_mlir_is_cut_or_squeezed_at_1280_px(tuned, open_page):
    function = "prefill_with_a_paged_cache_for_a_batch_of_four_sequences_of_five_hundred_and_twelve_tokens"
    head = "transformer.decoder.output_projection.language_model_head.dense_projection.weight"
    text = language_model(head).replace("@main", f"@{function}")
    page = open_page(tuned(text, "--trials", "3", "--only", "*_dispatch_0_*").html)
    page.click("#config summary")
    cut = """[...document.querySelectorAll("body *:not(.chart, .chart *, select, option)")]
        .filter(one => one.clientWidth && one.scrollWidth > one.clientWidth + 1).map(one => one.outerHTML)"""
    assert page.evaluate(cut) == [] and "…" not in page.inner_text("body")
    assert function in page.inner_text("#name") and head in page.inner_text("#list")
    assert [block.bounding_box()["width"] > 700 for block in page.locator("#config pre").all()] == [
        True,
        True,
    ]


@pytest.mark.parametrize("version", ["1_timed", 2])
def test_a_run_that_an_older_release_stored_is_shown(version, tmp_path, open_page):
    page = open_page(report(from_fixture(tmp_path, version)))
    assert page.is_visible("#config") and page.is_visible("#whole")
    assert not re.search("undefined|NaN|null", page.inner_text("body"))


def test_200_dispatches_of_a_killed_run_on_a_narrow_screen(db, open_page):
    names = [f"main_dispatch_{number}_matmul_{'4096x' * 12}f16" for number in range(199)] + [HOSTILE]
    add_run(db, {name: searched(name) for name in names}, ends=False, model=HOSTILE.replace("/", ""))
    page = open_page(report(db), width=360)
    assert page.locator("#list a").count() == 200 and "190 smaller" in page.inner_text("#left-out")
    for wanted, name in {"_137_": names[137], "onerror": HOSTILE}.items():
        page.fill("#filter", wanted)
        page.locator("#list a:visible").click()
        wait_for_dispatch(page, name)
    assert page.inner_text("h1") == HOSTILE.replace("/", "") and page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360
