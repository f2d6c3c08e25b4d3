import json
import re
from pathlib import Path

import pytest
from tool_support import EXAMPLES, HALVES, PLANTED, program, write

from tolk_mlir.tools import compare, tolk_opt, tolk_run

MARKUP = "<img src=x onerror=alert(1)></script></pre>&amp;"


@pytest.fixture(autouse=True)
def files(monkeypatch):
    monkeypatch.setattr(compare, "SECONDS", 0)
    write("in.mlir", HALVES), write("planted.py", PLANTED)


def test_two_settings_are_timed_kernel_by_kernel(tool):
    out, _ = tool(tolk_run, "in.mlir", "--set", "THREADS=1", "--compare", "--set", "NOOPT=1")
    assert out.startswith("A: --set THREADS=1\nB: --set THREADS=1 --set NOOPT=1\n")
    assert (
        len(re.findall(r"(?m)^(?:halves_\w+|whole call .*?) +\d(?: +[\d.]+ +[\d.]+%){2} +~?[\d.]+x$", out))
        == 3
    )
    assert out.endswith("outputs: identical\n")


def test_kernels_that_only_one_side_has_get_their_own_rows(tool):
    out, _ = tool(
        tolk_run, "in.mlir", "--load", "planted.py", "--compare", "--insert-before", "tolk-fuse=drop-fence"
    )
    assert re.search(r"(?m)^halves_\w+ +1 +[\d.]+ +[\d.]+% +-$", out) and "2 -> 1" in out


def test_outputs_that_differ_are_judged(tool):
    write(
        "sum.mlir",
        "tolk.func @f(%x: f32[9999]) {\n%y = tolk.reduce add %x over [0] : f32[]\ntolk.return %y }",
    )
    assert "both are right" in tool(tolk_run, "sum.mlir", "--compare", "--set", "NOOPT=1")[0]
    edit = ["--load", "planted.py", "--compare", "--insert-after", "tolk-fuse=swap-sub"]
    out, errors = tool(tolk_run, "in.mlir", *edit, status=1)
    assert "; B is wrong: result 0" in out and "A is wrong" not in out and "do not agree" in errors
    assert "followed by what to change" in tool(tolk_run, "in.mlir", "--compare", status=1)[1]


def test_a_speed_up_within_the_noise_is_marked():
    assert compare._cells([4e-6, 5e-6, 6e-6], [1e-6] * 3) == ("5.0", "10.0%", "1.0", "0.0%", "5.00x")
    assert compare._cells([4e-6, 5e-6, 6e-6], [4.8e-6] * 3)[-1] == "~1.04x"


def test_a_trace_has_the_passes_inside_the_compilation_and_then_the_launches(tool):
    tool(tolk_run, "in.mlir", "--trace", "trace.json")
    spans = {each["name"]: each for each in json.loads(Path("trace.json").read_text())["traceEvents"]}
    whole, fuse, last = spans["compile"], spans["tolk-fuse"], spans["halves_y"]
    assert whole["ts"] < fuse["ts"] < fuse["ts"] + fuse["dur"] < whole["ts"] + whole["dur"] < last["ts"]
    assert last["tid"] != fuse["tid"] and last["args"]["bytes"] == 3 * 64 * 8 * 4


def test_the_report_of_a_failure_goes_as_far_as_the_passes_did(tool):
    options = ["--load", "planted.py", "--insert-after", "tolk-fuse=crash", "--report", "out.html"]
    tool(tolk_opt, "in.mlir", "--emit", "tile", *options, status=1)
    assert re.search(r"<b>crash</b>.*<span>fails</span>", Path("out.html").read_text())


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


def opened(browser, file):
    page, events = browser.new_page(), []
    for kind in ("pageerror", "dialog", "console"):
        page.on(kind, lambda event: events.append(event))
    page.on("request", lambda request: request.is_navigation_request() or events.append(request))
    page.goto(Path(file).absolute().as_uri())
    return page, events


def test_the_page_works_in_a_browser(tool, browser):
    tool(tolk_run, EXAMPLES / "mlp.mlir", "--report", "out.html")
    page, events = opened(browser, "out.html")
    kernels = page.locator("#kernels tbody tr").count()
    fills = page.locator(".op[data-kernels]:not([data-kernels='']) rect").evaluate_all(
        "boxes => boxes.map(box => box.getAttribute('fill'))"
    )
    assert len(set(fills)) == kernels == page.locator("#plot circle").count() > 1
    page.locator("#kernels button").last.click()
    assert f"kernel.func @{page.locator('#kernels button').last.inner_text()}(" in page.inner_text("#chosen")
    assert "schedule [" in page.inner_text("#chosen") and page.locator(".op.picked").count() > 0
    page.fill("#find", "tolk.erf")
    page.press("#find", "Enter")
    assert page.locator(".op.current text").first.text_content() == "erf"
    page.click("#passes summary:has-text('kernel-schedule')")
    assert "schedule [" in page.locator("details[open] .added").first.inner_text()
    assert "accumulate f32" in page.inner_text("#precision")
    assert not events


def test_the_names_in_a_file_stay_text(tool, browser):
    text = HALVES.replace("@halves", f'@"{MARKUP}"').replace(
        "%x : f32[n, 8]", f'%x : f32[n, 8] loc("{MARKUP}"("{MARKUP}":1:1))'
    )
    name = write(MARKUP.replace("/", "") + ".mlir", text.replace("n, 8", "4, 8"))
    tool(
        tolk_run,
        name,
        "--report",
        "out.html",
        "--set",
        "BEAM=1",
        "--set",
        "PARALLEL=0",
        "--device",
        "sim:sm_80",
    )
    page, events = opened(browser, "out.html")
    page.locator(".op:has-text('tolk.sub')").click()
    assert page.title() == name and MARKUP in page.inner_text("#chosen")
    assert re.search(r"searched, \d+ timed", page.inner_text("#search"))
    assert page.locator("img").count() == 0 and page.locator("script").count() == 1 and not events
