"""The report in a browser. The runs are real ones, on the HIP double, where a smaller workgroup is faster."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from specmgr.api import Options, Timing, tune
from specmgr.commands.report import report
from specmgr.store import Store

from support import served
from support.models import elementwise, language_model, matmul, write
from support.paths import NO_REFERENCE, ROOT
from support.runs import KERNEL, stored, wait_for, without_its_weights
from support.stored_runs import HOSTILE, add_run, from_fixture, searched

UNITS = {"µs": 1, "us": 1, "ms": 1e3, "s": 1e6}
FUNCTION = "prefill_with_a_paged_cache_for_a_batch_of_four_sequences_of_five_hundred_and_twelve_tokens"
HEAD = f"transformer.decoder.output_projection.lm_head.dense_projection.{HOSTILE}"
MODEL = language_model(HEAD).replace("@main", f"@{FUNCTION}")
TWO_MATMULS = matmul(128, 128, 128, "f32", name="first") + matmul(128, 128, 136, "f32", name="second")
BRIEF = ("--target", "gfx942", "--search", "random", "--rep", "10", "--warmup", "1", "-j2")


@dataclasses.dataclass
class Run:
    """What `specmgr tune` printed, what it stored, and its page."""

    summary: str
    progress: str
    result: dict
    trials: list
    html: str
    folder: Path

    def trials_of(self, dispatch):
        return [trial for trial in self.trials if trial["dispatch"] == dispatch["name"]]


@pytest.fixture(scope="module")
def tuned(rocm_double, tmp_path_factory):
    def run(text, *arguments, status=0, folder=None, piped=False, stop_with=None, **double):
        """`stop_with` is a signal to send once there are new trials. A double that computes gets a reference."""
        folder = folder or tmp_path_factory.mktemp("run")
        settings = {f"DOUBLE_{name.upper()}": value for name, value in double.items()}
        settings |= {"ROCM_PATH": str(rocm_double), "XDG_CACHE_HOME": str(folder), "COLUMNS": "200"}
        settings["PYTHONPATH"] = os.pathsep.join(
            map(str, [ROOT] if "compute" in double else [NO_REFERENCE, ROOT])
        )
        model, db = write(folder, text), folder / "trials.db"
        files = ("-" if piped else model.name, "--db", db.name, "--report", "report.html")
        command = [sys.executable, "-m", "specmgr", "tune", *files, *BRIEF, *arguments]
        streams, earlier = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE), len(stored(db))
        with subprocess.Popen(
            command, cwd=folder, env=os.environ | settings, text=True, **streams
        ) as process:
            if stop_with:
                has_trials = wait_for(lambda: len(stored(db)) >= earlier + 4)
                process.send_signal(stop_with)
                assert has_trials
            summary, progress = process.communicate(text if piped else None, timeout=900)
        assert process.returncode == status, progress
        with Store(db) as store:
            result = store.runs()[-1].result
        trials = json.loads(report(db, format="json"))["trials"]
        html = (folder / "report.html").read_text(encoding="utf-8") if result else report(db)
        return Run(summary, progress, result, trials, html, folder)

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
def with_options(tuned):
    """A dynamic model at two sizes, for which `--pipeline` finds a kernel each."""
    sizes = ("--at", "128x256", "--at", "512x256:3", "--knob", "threads=128,512", "--trials", "6")
    flags = ("--", "--iree-rocm-specialize-dispatches=false")
    return tuned(matmul("?", 512, 256), "--pipeline", *sizes, *flags, rows="1")


@pytest.fixture(scope="module")
def with_triton(tuned):
    """Two dispatches of nearly one size, from standard input. Only Triton's kernels get a fast workgroup size."""
    knobs = ("--knob", "warps=2", "--knob", "threads=256", "--knob", "block=32x32x*")
    return tuned(TWO_MATMULS, "-o", "chat.spec.mlir", "--trials", "3", *knobs, piped=True, compute="1")


@pytest.fixture(scope="module")
def after_an_upgrade(tuned, with_triton, tmp_path_factory):
    """That run again, as if another Triton had made its kernels. They stay in the spec, since new ones are slower."""
    folder = shutil.copytree(with_triton.folder, tmp_path_factory.mktemp("again"), dirs_exist_ok=True)
    with contextlib.closing(sqlite3.connect(folder / "trials.db")) as db, db:
        db.execute("UPDATE trials SET generator_version = 'older' WHERE generator = 'triton'")
    knobs = ("--knob", "warps=4", "--knob", "threads=256")
    return tuned(TWO_MATMULS, "-o", "chat.spec.mlir", "--trials", "3", *knobs, folder=folder, compute="1")


@pytest.fixture(scope="module")
def got_slower(tuned):
    """A served model, whose winners are faster alone but slow it down."""
    calls = ("--call", f"prefill,4x{served.WIDTH}", "--call", "decode:128")
    search = ("--no-triton", "--trials", "2", "--knob", "threads=64")
    return tuned(served.decoder(), *calls, *search, kernels="64,model-slow")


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
    assert before / after == pytest.approx(ratio, rel=0.015, abs=0.006) and low <= ratio <= high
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


def click(page, dot, across=0.5):
    """Click a dot, and return its tooltip. Plotly only reports a click on a dot that is hovered."""
    dot.scroll_into_view_if_needed()
    box = dot.bounding_box()
    page.mouse.move(0, 0)
    page.evaluate("document.querySelectorAll('.js-plotly-plot').forEach(chart => Plotly.Fx.unhover(chart))")
    page.wait_for_selector(".hovertext", state="detached")
    page.mouse.move(box["x"] + box["width"] * across, box["y"] + box["height"] / 2)
    page.wait_for_selector(".hovertext", state="attached")
    tooltip = page.text_content(".hovertext")
    page.mouse.down()
    page.mouse.up()
    return tooltip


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


def overflowing(page):
    """Return the elements whose content is wider than they are, and the cells that end beyond the window."""
    return page.evaluate(
        """[...document.querySelectorAll("body *:not(.chart, .chart *, select, option)")]
        .filter(one => one.clientWidth && one.scrollWidth > one.clientWidth + 1
            || one.matches("td") && one.getBoundingClientRect().right > innerWidth)
        .map(one => one.outerHTML)"""
    )


def cells(page, where):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"{where} tr:has(td)").all()]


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
    for label in (f"model.mlir:{lines[0]}, layers.*.weight", f"model.mlir:{lines[2]}, {HEAD}"):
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
        texts[0]: texts[1:]
        for texts in (row.split("\t") for row in page.locator("#config tr").all_inner_texts())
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
    assert "did not get through" not in page.inner_text("#notes") and not page.is_visible("#apply")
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


def test_a_drag_zooms_in_and_a_double_click_zooms_out(timed, open_page):
    page = open_page(timed.html)
    for chart in ("roofline", "progress", "resources", "spread"):
        page.locator(f"#{chart}").scroll_into_view_if_needed()
        box = page.locator(f"#{chart} .nsewdrag").bounding_box()
        view = f"String(document.querySelector('#{chart} .chart').layout.xaxis.range)"
        whole, x, y = page.evaluate(view), box["x"] + 0.6 * box["width"], box["y"] + 0.3 * box["height"]
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x + 60, y + 40, steps=3)
        page.mouse.up()
        page.wait_for_function(f"whole => {view} !== whole", arg=whole)
        page.mouse.dblclick(x, y)
        page.wait_for_function(f"whole => {view} === whole", arg=whole)


def test_the_knobs_that_mattered_have_whole_labels(timed, open_page):
    page = open_page(timed.html)
    assert ["threads", "64"] in [row[::2] for row in cells(page, "#knobs")]
    # The names of a few matrix instructions stand in for a long value.
    page.locator("#knobs td:last-child").first.evaluate(
        "cell => cell.append('MFMA_F32_16x16x16_F16'.repeat(4))"
    )
    assert overflowing(page) == []


def test_the_focus_follows_a_link_to_the_details_and_back(timed, open_page):
    page, head = open_page(timed.html), timed.result["dispatches"][1]["name"]
    page.locator("#list a").last.press("Enter")
    wait_for_dispatch(page, head)
    assert page.evaluate("document.activeElement.id") == "name"
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    assert page.evaluate("document.activeElement.hash") == f"#{head}"


def test_an_unknown_link_is_said_to_be_one_and_a_button_can_copy_again(timed, open_page):
    page = open_page(timed.html, fragment="#gone")
    assert "#gone names no dispatch" in page.inner_text("#unknown")
    page.locator("#list a").first.click()
    page.wait_for_selector("#unknown:empty", state="attached")
    assert copied(page, "#apply") == timed.result["command"]
    page.wait_for_selector("#apply button:text-is('Copy')")


def test_one_trial_gets_no_chart_and_the_missing_model_time_gets_a_reason(tuned, open_page):
    run = tuned(matmul(), "--trials", "1")
    page, reason = open_page(run.html), run.result["model"]["reason"]
    assert "1 trial" in page.inner_text("#list") and page.locator("#detail .chart:visible").count() == 0
    assert page.is_visible("#config") and not page.is_visible("#apply")
    assert f"not timed, since {reason}" in " ".join(run.summary.split())
    assert reason in page.inner_text("#whole").lower()
    assert "The search did not get through 1 of 1 dispatch. Run again" in page.inner_text("#notes")


def test_winners_that_change_the_model_s_outputs_are_reported_as_that(tuned, open_page):
    all_wrong = ("--trials", "4", "--no-triton", "--knob", "threads=64")
    run = tuned(matmul(512, 512, 256), *all_wrong, kernels="64,model-wrong")
    assert run.result["model"]["outputs_match"] is False and run.result["spec"] is None
    page = open_page(run.html)
    for text in (run.summary, page.inner_text("#check")):
        assert "utputs differed with every winner" in text
    assert page.inner_text("#standing").startswith("Do not use") and not page.is_visible("#apply")


def test_a_model_that_differs_from_its_reference_is_not_to_be_used(tuned, open_page):
    run = tuned(
        matmul(64, 64, 64, "f32"),
        "--trials",
        "1",
        "--no-triton",
        status=1,
        compute="1",
        kernels="-1,model-wrong",
    )
    page = open_page(run.html)
    assert page.inner_text("#standing").startswith("Do not use this")
    assert "MISCOMPILES" in page.inner_text("#standing") and "iree-compile" not in page.inner_text("body")
    assert page.inner_text("#check").split("\n")[:2] == ["Outputs, against the CPU", "Differ"]


def test_a_model_that_does_not_compile_is_not_given_up_on_while_options_are_untried(tuned, open_page):
    flags = ("--", "--iree-opt-const-eval=false")
    run = tuned(without_its_weights(), "--pipeline", "--budget", "1s", "--no-triton", *flags, status=1)
    page, statuses = open_page(run.html), [one["status"] for one in run.result["pipeline"]["tried"]]
    assert page.inner_text("#standing").startswith("Do not use this") and not page.is_visible("#apply")
    assert "dense_resource<absent" in page.inner_text("#standing") and "mends" not in page.inner_text("body")
    assert run.progress.count("\nerror: the model does not compile") == 1
    assert f"did not time {statuses.count('not_reached')} of {len(statuses)} variants" in page.inner_text(
        "#notes"
    )


def test_the_compiler_s_errors_are_counted_and_quoted(tuned, open_page):
    # The default has to compile. Otherwise the whole model's failure may end the run before any trial has ended.
    limit = (
        "--",
        "--iree-llvmcpu-target-cpu=haswell",
        "--iree-llvmcpu-max-allowed-number-of-native-vectors=2",
    )
    too_wide = ("--knob", "vector_common_parallel=32")
    run = tuned(elementwise(), "--target", "cpu", "--compile-only", "--trials", "4", *too_wide, *limit)
    page, failed = open_page(run.html), [one for one in run.trials if one["status"] == "compile_error"]
    rows = cells(page, "#failures")
    assert sum(int(row[0]) for row in rows) == len(failed) > 0
    assert rows[0][1] == "failed to compile" and "large vector sizes" in rows[0][2]
    assert f"{len(failed)} failed to compile" in run.summary and f"{len(failed)} failed" in page.inner_text(
        "#trials"
    )


def test_a_killed_run_claims_nothing_and_the_next_reuses_its_trials_until_ctrl_c(tuned, open_page):
    arguments = (KERNEL, "--no-triton", "--knob", "threads=64,128")
    killed = tuned(*arguments, stop_with=signal.SIGKILL, status=-signal.SIGKILL)
    page = open_page(killed.html)
    assert not list(killed.folder.glob("*.spec.*")) and not page.is_visible("#apply")
    assert re.search(
        "(?s)nothing was written or checked.*Run the same command again", page.inner_text("#standing")
    )
    assert page.locator("#tiles b").all_inner_texts() == [
        "Not checked",
        "Not confirmed",
        str(len(killed.trials)),
    ]
    assert "best so far" in page.inner_text("#bars") and "tuned" not in page.inner_text("body")

    resumed = tuned(*arguments, folder=killed.folder, stop_with=signal.SIGINT, status=128 + signal.SIGINT)
    page, reused = open_page(resumed.html), sum(trial["run"] == 1 for trial in resumed.trials)
    assert (
        "was interrupted" in page.inner_text("#notes") and copied(page, "#apply") == resumed.result["command"]
    )
    assert page.inner_text("#standing h2") == "model.spec.mlir is ready to use"
    assert reused >= 3 and all(f"{reused} reused" in page.inner_text(part) for part in ("#trials", "#facts"))
    best = page.eval_on_selector("#progress .chart", "chart => chart.data[0]")
    assert best["x"][:2] == [0, 0] and best["y"][0] == pytest.approx(84)


def test_a_served_model_that_got_slower_shows_each_function_and_offers_no_build(got_slower, open_page):
    run = got_slower
    page, functions = open_page(run.html), run.result["functions"]
    assert run.result["model"]["verdict"] == "slower" and "Whole model: slower" in page.inner_text("#whole")
    for text in (run.summary, page.inner_text("#standing")):
        assert "No spec was written, since the model was slower with it" in text
    assert not page.is_visible("#apply") and "tuned" not in page.inner_text("#bars")
    rows = cells(page, "#functions")
    assert [row[:2] for row in rows] == [["prefill", "1"], ["decode", "128"], ["all the calls", ""]]
    for row, figures in zip(rows, [*functions, run.result["model"]], strict=True):
        assert_figures_agree(" ".join(row[2:]), figures)
    assert rows[1][-1] == "slower"


def test_a_triton_winner_is_named_with_its_knobs_and_its_source(with_triton, open_page):
    page, first = open_page(with_triton.html), with_triton.result["dispatches"][0]
    assert "2 Triton kernels" in page.inner_text("#kernels")
    assert all("Triton kernel" in page.inner_text(part) for part in ("#list a", "#facts"))
    knobs = dict(
        page.locator("#config table")
        .first.locator("tr")
        .evaluate_all("rows => rows.map(row => row.innerText.split('\\t'))")
    )
    assert knobs.pop("knob") == "winner" and knobs.keys() == json.loads(first["config"]).keys()
    assert (knobs["template"], knobs["warps"]) == ("matmul", "2") and "–" not in knobs.values()  # noqa: RUF001
    source, spec = copied(page, "#kernel"), (with_triton.folder / "chat.spec.mlir").read_text()
    assert source.startswith("@triton.jit\ndef kernel(") and "tl.dot(" in source
    assert f"{textwrap.indent(source, '  // ')}  util.func private @kernel_{first['name']}(" in spec


def test_a_model_with_no_file_has_its_output_s_name_and_its_reference_is_named(with_triton, open_page):
    page = open_page(with_triton.html)
    assert page.inner_text("h1") == "chat.spec.mlir" and page.title().startswith("chat.spec.mlir")
    assert page.inner_text("#check").split("\n")[:2] == ["Outputs, against the CPU", "Match"]


def test_the_trials_of_another_version_of_a_generator_are_left_out(with_triton, after_an_upgrade, open_page):
    first = after_an_upgrade.result["dispatches"][0]
    page = open_page(after_an_upgrade.html, fragment=f"#{first['name']}")
    assert any(trial["generator"] == "triton" for trial in with_triton.trials)
    # Whether IREE's configs got one of so few trials depends on the order in which those ended.
    valid = [one["config"] for one in with_triton.trials if one["generator"] == "iree" and not one["default"]]
    assert sorted(trial["config"] for trial in after_an_upgrade.trials if trial["run"] == 1) == sorted(valid)
    count = sum(sum(dispatch["trials"].values()) for dispatch in after_an_upgrade.result["dispatches"])
    assert page.inner_text("#trials b") == str(count)
    assert ("reused" in page.inner_text("#trials")) == bool(valid)
    older = {trial["config"] for trial in with_triton.trials_of(first) if trial["generator"] == "triton"}
    assert configs_behind_the_dots(page, "progress") & older == {first["config"]}


def test_a_winner_that_was_timed_only_in_the_final_race_has_a_dot_from_that(after_an_upgrade, open_page):
    first = after_an_upgrade.result["dispatches"][0]
    assert first["config"] not in {trial["config"] for trial in after_an_upgrade.trials_of(first)}
    page = open_page(after_an_upgrade.html, fragment=f"#{first['name']}")
    assert page.inner_text("#outcome").startswith("kept an earlier rule")
    tooltip = click(page, dots(page, "progress", "winner"))
    assert "by the final race" in tooltip and times_us(tooltip) == pytest.approx([first["best_us"]], rel=0.01)
    assert page.locator("#config pre").first.inner_text() == first["config"]
    best = page.eval_on_selector("#progress .chart", "chart => chart.data[0].y")
    assert [best[0], best[-1]] == pytest.approx([first["baseline_us"], first["best_us"]], rel=0.01)
    assert copied(page, "#kernel").startswith("@triton.jit")


def test_where_the_roofline_s_dots_overlap_a_click_opens_the_dispatch_of_the_tooltip(with_triton, open_page):
    page, names = open_page(with_triton.html), [one["name"] for one in with_triton.result["dispatches"]]
    both = dots(page, "roofline", "tuned").all()
    assert abs(both[0].bounding_box()["x"] - both[1].bounding_box()["x"]) < 7
    for dot, across, name in zip(both, (0.05, 0.95), names, strict=True):
        assert name.partition("_dispatch_")[2] in click(page, dot, across)
        wait_for_dispatch(page, name)


def test_every_column_of_every_table_stays_in_view(timed, with_options, got_slower, open_page):
    for run, tables in (
        (timed, ["knobs", "config", "failures"]),
        (with_options, ["sizes", "variants"]),
        (got_slower, ["functions"]),
    ):
        page = open_page(run.html, width=390)
        for width in (390, 500, 960):
            page.set_viewport_size({"width": width, "height": 720})
            # Plotly draws its charts again a moment after the window has changed.
            page.wait_for_function(
                """() => [...document.querySelectorAll(".chart .main-svg")]
                .every(svg => svg.clientWidth <= svg.closest(".chart").clientWidth + 1)"""
            )
            assert overflowing(page) == [], width
            assert all(page.locator(f"#{name} td:last-child").first.is_visible() for name in tables)


def test_the_table_of_sizes_ends_in_the_headline_s_figures(with_options, open_page):
    page, result = open_page(with_options.html), with_options.result
    rows = cells(page, "#sizes")
    assert [row[:2] for row in rows] == [
        ["128x256xf16", "25%"],
        ["512x256xf16", "75%"],
        ["weighted mean", ""],
    ]
    for row, figures in zip(rows, [*result["sizes"], result["model"]], strict=True):
        assert_figures_agree(" ".join(row[2:]), figures)
    assert times_us(" ".join(rows[-1])) == times_us(page.inner_text("#whole"))[:2]


def test_the_distinct_variants_come_first_with_their_flags_and_are_said_to_be_briefly_tuned(
    with_options, open_page
):
    page, tried = open_page(with_options.html), with_options.result["pipeline"]["tried"]
    by_name = {" + ".join(variant["options"]) or "no added options": variant for variant in tried}
    names = page.locator("#variants td:first-child > div > span").all_text_contents()
    is_duplicate = [by_name[name]["status"] == "duplicate" for name in names]
    assert sorted(names) == sorted(by_name) and any(is_duplicate) and is_duplicate == sorted(is_duplicate)
    assert page.locator("#variants td:first-child:visible").count() == min(is_duplicate.count(False), 10)
    chosen = page.inner_text("#variants .chosen")
    assert "kernels-for-bounded-sizes" in chosen and " ".join(by_name[names[0]]["flags"]) in chosen
    assert "each was tuned briefly" in page.inner_text("#variants") and "@" in page.inner_text("#apply pre")


def test_after_choosing_options_each_chart_goes_from_the_default_down_to_the_winner(with_options, open_page):
    page = open_page(with_options.html)
    improved = [one for one in with_options.result["dispatches"] if one["outcome"] == "improved"]
    assert improved
    for dispatch in improved:
        page.evaluate("name => { location.hash = encodeURIComponent(name); }", dispatch["name"])
        wait_for_dispatch(page, dispatch["name"])
        traces = page.eval_on_selector(
            "#progress .chart", "chart => Object.fromEntries(chart.data.map(t => [t.name, t]))"
        )
        best, default, winner = (traces[name] for name in ("best so far", "default", "winner"))
        assert default["x"] == [min(x for trace in traces.values() for x in trace["x"])]
        assert [best["y"][0]] == pytest.approx(default["y"]) and best["y"][-1] < 1.001 * winner["y"][
            0
        ] < best["y"][0]


def test_no_name_or_mlir_is_cut_or_squeezed_at_1280_px(timed, open_page):
    page = open_page(timed.html)
    page.click("#config summary")
    assert overflowing(page) == [] and "…" not in page.inner_text("body")
    assert FUNCTION in page.inner_text("#name") and HEAD in page.inner_text("#list")
    assert [block.bounding_box()["width"] > 700 for block in page.locator("#config pre").all()] == [
        True,
        True,
    ]


def test_candidates_that_lose_at_another_size_do_not_read_as_the_winner(tuned, open_page):
    """Workgroups of 128 threads win at every size. The larger ones lose to the default where there are few rows."""
    search = ("--no-triton", "--trials", "8", "--knob", "threads=128,512,1024")
    sizes = ("--at", "128x256", "--at", "1024x256", "--", "--iree-rocm-specialize-dispatches=false")
    run = tuned(matmul("?", 512, 256), *search, *sizes, rows="1", kernels="-128,slow")
    page, lost = open_page(run.html), run.result["dispatches"][0]["trials"]["regresses"]
    assert page.inner_text("#outcome") == "improved" and "is ready to use" in page.inner_text("#standing")
    words = "rejected for being slower at some input size"
    assert re.search(
        rf"{lost} of the \d+ candidates that lost were rejected, since", page.inner_text("#facts")
    )
    assert all(f"{lost} {words}" in text for text in (run.summary, page.inner_text("#trials")))
    assert "regresses" not in run.summary + page.inner_text("body") and "failed" not in page.inner_text(
        "#list"
    )


def test_a_module_s_run_has_its_output_s_name_and_its_unchecked_spec_is_not_offered(
    hip, db, tmp_path, open_page
):
    torch = pytest.importorskip("torch", reason="`make test-all` installs PyTorch")

    class Wrapper(torch.nn.Module):
        def forward(self, x, y):
            """Every output is NaN, so no comparison can show anything."""
            return torch.sqrt(-1 - (x @ y).abs())

    hip.compute()
    search = {"trials": 3, "knobs": ["threads=64"], "jobs": 2, "timing": Timing(warmup_ms=1, rep_ms=10)}
    options = Options(
        target="gfx942", output=tmp_path / "chat.spec.mlir", db=db, allow=["unchecked"], **search
    )
    result = tune(Wrapper(), options, example_inputs=(torch.ones(256, 256), torch.ones(256, 256)))
    assert result.spec and result.command and result.imported.run_command and result.model.unchecked
    page = open_page(report(db))
    assert page.inner_text("h1") == "chat.spec.mlir" and page.title().startswith("chat.spec.mlir")
    assert "Wrapper" in page.text_content("#setup")
    assert page.inner_text("#standing h2") == "Do not use this until you have checked the model yourself"
    assert (
        result.model.unchecked in page.inner_text("#standing")
        and page.inner_text("#check b") == "Not checked"
    )
    assert not re.search("iree-compile|iree-run-module", page.inner_text("body"))
    assert page.locator("#whole .good, #check .good").count() == 0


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
