"""What the HTML report shows, in a browser."""

import math

import pytest
import report_samples as samples

from harness.results import Crash, ElementMap, Report, Result


def test_a_failure_shows_all_that_is_needed_to_act_on_it(show):
    page = show(samples.real())
    assert page.visible("h1") == ["1 of 2 cases failed"]
    assert page.visible(".grid thead th") == ["Scenario", "Starting at ZeRO-2", "Starting at ZeRO-3"]
    assert page.visible(".grid tbody :is(th, td)")[:3] == ["stock-muon", "", "✕ ZeRO-3 DP2 → ZeRO-3 DP1"]
    assert page.find("#grid").location["y"] < page.find("#failures").location["y"]
    assert page.visible(".cure") == ["Cure: it passes with the fixes muon-clip, universal"]
    assert page.visible(".converter") == ["Convert with roundtrip convert in place of ds_to_universal."]
    assert page.visible("figure .diagnosis")[0] == "scaled by 12.1855"
    assert page.visible(".map text")[:3] == ["rank 0", "rank 1", "5 × 3"]  # noqa: RUF001
    assert page.visible(".charts figcaption") == [
        "Error against its bound (log)",
        "Gradient norm",
        "Learning rate, group 0",
        "Learning rate, group 1",
    ]
    assert page.visible(".replay pre") == ["roundtrip run stock-muon.yaml --fixes none"]
    assert "deepspeed0.20.3" in page.visible("#versions div")
    page.unfold()
    assert "Log of rank 0 in phase 0" in page.visible("summary")
    assert any("KeyError: 'exp_avg'" in log for log in page.visible(".log"))
    assert page.run("return performance.getEntriesByType('resource')") == []


def test_the_note_of_a_pass_is_seen_without_a_click(show):
    page = show(samples.of_verdicts("passed"))
    assert page.visible("h1") == ["1 case passed"]
    assert page.visible("header.passed")
    assert page.visible(".note")[0].startswith("the clip never fired")


def test_the_map_paints_the_elements_that_differ_and_the_edge_between_ranks(show):
    report = samples.real()
    differing, ranks = [[0, 0, 0], [0, 1, 1], [1, 0, 0]], [[0, 0, 0], [0, 1, 1], [1, 1, 1]]
    report.results[0].checks[0].differences[0].map = ElementMap([3, 3], differing, ranks)
    probe = """const [selector, test, points] = arguments, path = document.querySelector('.map ' + selector);
        path.style.vectorEffect = 'none'; path.style.strokeWidth = 0.1;
        return points.map(([x, y]) => +path[test](new DOMPoint(x, y)))"""
    page = show(report)
    centres = [(x + 0.5, y + 0.5) for y in range(3) for x in range(3)]
    assert page.run(probe, ".shade3", "isPointInFill", centres) == [cell for row in differing for cell in row]
    on, off = [(0.5, 2), (1, 1.5), (1.5, 1), (2.5, 1)], [(0.5, 1), (1.5, 2), (2, 1.5), (1, 0.5)]
    assert page.run(probe, ".edge", "isPointInStroke", on + off) == [1] * 4 + [0] * 4


def test_values_that_are_not_finite_are_drawn_and_named(show):
    report = samples.real()
    first, second = report.results[0].steps
    first.error_to_bound, second.error_to_bound = math.inf, math.nan
    first.gradient_norm, second.gradient_norm, second.lr = None, math.nan, [-math.inf]
    assert show(report).visible(".odd") == ["inf", "nan", "bound", "nan", "-inf"]


@pytest.mark.parametrize(("verdicts", "interrupted", "heading"), samples.NOT_SUCCESSES)
def test_only_a_success_looks_like_one(show, verdicts, interrupted, heading):
    page = show(samples.of_verdicts(*verdicts, interrupted=interrupted))
    assert page.visible("h1") == [heading]
    assert page.browser.title.startswith(heading)
    assert not page.visible("header.passed")


def test_users_text_stays_text(show):
    page = show(samples.hostile())
    page.unfold()
    assert page.run("return document.querySelectorAll('#planted, img, [onerror]').length") == 0
    assert page.run("return document.scripts.length") == 1
    places = [".grid tbody th", ".title > b", ".about", ".state", ".diagnosis", ".log", ".replay", ".note", ".crash"]
    for place in *places, ".symptom", ".remedy", ".causes a", ".cures code":
        assert samples.MARKUP + " {{ 7*7 }} [bold]&amp;" in page.visible(place)[0], place
    assert page.find(".grid .mark").accessible_name.startswith(samples.MARKUP)
    everything = page.run("return document.body.textContent")
    assert r"\x00\x1b]0;title\x07\u202e\ud800" in everything
    assert not set(everything) & set("\x00\x1b\x07\u202e")


def test_the_policy_would_stop_markup_that_got_through(show):
    planted = "<script>document.title = 'ran'</script><style>h1 {display: none}</style><img src='beside.png'><main>"
    page = show(samples.real(), edit=lambda source: source.replace("<main>", planted))
    assert page.browser.title != "ran"
    assert page.visible("h1")
    assert sum("Content Security Policy" in complaint for complaint in page.complaints()) == 3


def test_a_thousand_results_can_be_filtered_and_reached(show, tmp_path):
    page = show(samples.nightly())
    assert (tmp_path / "0.html").stat().st_size < 6_000_000
    assert len(page.visible(".grid .mark")) == len(page.visible(".grid .mark.failed")) == 400
    assert page.visible("#causes h2") == ["400 failures, 2 distinct causes"]
    assert page.visible(".cures li") == ["muon-clip 400", "universal 400"]
    assert not page.visible(".body")

    page.find("[type=search]").send_keys("=777 MOMENTUM")
    assert page.visible(".title > b") == ["scenario-31[case=777]"]
    assert page.visible(".grid tbody th") == ["scenario-31"]
    assert page.visible("output") == ["1 of 1000 shown"]
    page.find(".grid .mark:not([hidden])").click()
    assert page.visible(".causes a") == ["scenario-31[case=777]"] * 2
    assert len(page.visible(f"{page.case('scenario-31[case=777]')} .chart")) == 4
    assert page.visible(".map")

    page.find("[type=search]").clear()
    page.find("[value=failed]").click()
    assert len(page.visible(".grid .mark")) == len(page.visible(".grid .mark.passed")) == 600
    assert not page.visible("#failures")


def test_a_link_opens_a_result_that_is_folded_away(show):
    report = samples.of_verdicts(*["passed"] * 30)
    page = show(report)
    assert not page.visible(last := page.case("case-29"))
    assert show(report, anchor=last).visible(f"{last} .facts")


@pytest.mark.parametrize("report", [samples.real, samples.hostile, samples.every_engine])
def test_nothing_is_wider_than_a_phone(show, report):
    page = show(report(), width=340)
    page.unfold()
    assert page.run("return document.documentElement.scrollWidth") == 340


def test_the_page_follows_the_readers_colour_scheme(show):
    def brightness(scheme):
        body = show(samples.real(), scheme=scheme).find("body")
        colours = (body.value_of_css_property(name) for name in ("background-color", "color"))
        return [int(colour.split(",")[1]) for colour in colours]

    (light_paper, dark_ink), (dark_paper, light_ink) = brightness("light"), brightness("dark")
    assert min(light_paper, light_ink) > 200
    assert max(dark_paper, dark_ink) < 50


def test_the_page_leads_with_causes_and_ranks_each_fix(show):
    page = show(samples.of_several_causes())
    assert page.visible(".cures li") == ["universal 4", "muon-clip 3", "no fix was found: 1"]
    assert page.visible("#causes h2") == ["7 failures, 3 distinct causes"]
    assert page.visible(".causes :is(.count, .symptom, .remedy)") == [
        *("4 cases", "KeyError: 'exp_avg'", "fix: universal"),
        *("3 cases", "reference fails on sum, exp_avg", "fix: muon-clip"),
        *("1 case", "restore fails on frozen"),
    ]
    assert page.visible(".causes .names")[1] == "clip-sum clip-exp_avg both"
    assert page.find("#causes").location["y"] < page.find("#grid").location["y"]


def test_a_difference_and_a_crash_read_as_two_failures(show):
    page = show(samples.real())
    checks, crash = page.visible("#failures .headline")
    assert checks == "reference failed"
    assert crash.startswith("it also crashed in phase 0, converting with the stock converter: KeyError")
    assert page.find(".headline").location["y"] < page.find(".headline.second").location["y"]


@pytest.mark.parametrize("verdict", ["failed", "xfailed"])
@pytest.mark.parametrize("position", [0, 59])
def test_more_states_opens_as_many_as_it_says(show, verdict, position):
    results = [samples.differing(f"case-{number}", *["exp_avg"] * 17) for number in range(60)]
    results[position].verdict = verdict
    page = show(Report(results=results))
    page.unfold()
    case = page.case(f"case-{position}")
    (promised,) = page.visible(f"{case} .more > summary")
    assert promised == f"{len(page.visible(f'{case} .more .state'))} more states"
    assert sorted(page.visible(f"{case} .body .state")) == sorted(f"layers.{at}.weight exp_avg" for at in range(17))


def test_a_list_that_the_check_cut_short_says_so(show):
    page = show(Report(results=[samples.differing("large", *["exp_avg"] * 200)]))
    page.unfold()
    assert page.visible(".more > p") == ["A check keeps only its first 200, so others may differ too."]


def test_the_date_is_shown_where_it_is_known(show):
    report = samples.as_first_released()
    assert not show(report).visible("time")
    report.started = "2026-03-01T01:30:59+02:00"
    assert show(report).visible("header time") == ["2026-02-28 23:30 UTC"]


def test_a_long_log_is_cut_between_its_lines(show):
    report = samples.real()
    lines = [f"line {number} of the log" for number in range(9000)]
    report.results[0].crash.detail = "\n".join(lines)
    page = show(report)
    shown = page.find("[aria-label=Traceback]").get_attribute("textContent").split("\n")
    assert [line for line in shown if line not in set(lines)] == ["[...]"]
    assert (shown[0], shown[-1]) == (lines[0], lines[-1])


def test_an_error_of_the_harness_is_not_shown_as_a_defect(show):
    crash = Crash("exception", "harness", "OSError: the disk is full", "checking", detail="Traceback: the frames")
    page = show(Report(results=[Result(f"case-{number}", "error", crash=crash) for number in range(2)]))
    assert page.visible("header.error h1") == ["The harness could not finish 2 of 2 cases"]
    assert page.visible(".causes .error :is(.count, .unproved)") == ["2 cases", "the harness could not finish"]
    page.find(".causes a").click()
    assert page.visible(".body h3") == ["The harness could not go on"]
    page.unfold()
    assert page.visible(".log")[0] == "Traceback: the frames"


def test_a_skip_shows_its_reason(show):
    report = samples.of_verdicts("passed")
    report.results.append(Result("large", "skipped", reason="it needs 8 GPUs, and there are 2"))
    page = show(report)
    assert page.visible("h1") == ["No unexpected failure in 1 case"]
    assert "1 case skipped." in page.visible("header")[0]
    assert page.visible("#skipped .headline") == ["it needs 8 GPUs, and there are 2"]


def test_a_hang_shows_every_ranks_stack(show):
    stacks = "rank 0, step 1:\n  in all_reduce\nrank 1, step 1:\n  in barrier"
    hangs = [Crash("timeout", "code under test", f"no end after {n} s", f"step {n}", 0, 1, stacks) for n in (1, 2)]
    page = show(Report(results=[Result(hang.stage, "failed", crash=hang) for hang in hangs]))
    assert page.visible("#causes h2") == ["2 failures, 1 distinct cause"]
    assert page.visible(".headline")[0] == "hung in phase 0, rank 1, step 1: no end after 1 s"
    page.unfold()
    assert page.visible(".body :is(h3, summary)")[:2] == ["The code under test hung", "Every rank's stack"]
    assert page.visible(".log")[0] == " ".join(stacks.split())


def test_an_interrupted_run_says_that_cases_are_missing(show):
    page = show(samples.of_verdicts("passed", interrupted=True))
    assert page.visible("header.error strong") == ["The run did not finish."]
    assert page.visible(".grid .mark") == ["✓"]


def test_the_grid_has_a_column_for_each_engine_and_shows_every_axis(show):
    page = show(samples.every_engine(), width=800)
    kinds = ["ZeRO-0", "ZeRO-1", "ZeRO-2", "ZeRO-3", "DDP", "FSDP2", "HSDP"]
    assert page.visible(".grid thead .phase") == kinds
    starts = ["DP2 SP2", "DP2 PP3", "DP4 EP2 x2", "DP4 EP4", "DP2", "DP2 TP2", "DP4 R2"]
    assert page.visible(".grid tbody tr:last-child .layout") == [
        f"{kind} {start} → HSDP DP4 R2" for kind, start in zip(kinds, starts, strict=True)
    ]
    assert "on DeepSpeed 0.20.3 and torch 2.13.0 (cpu)" in page.visible("header")[0]
    assert page.run("return document.documentElement.scrollWidth <= 800")


def test_the_page_of_a_script_speaks_of_no_scenario_or_phase(show):
    page = show(samples.of_a_script())
    assert page.visible(".grid :is(th, td)") == ["Script", "Saved → resumed", "train.py", "✕ DDP DP2 → DDP DP3"]
    assert page.visible(".headline") == ["the optimizer's state was not loaded"]
    words = page.find("body").text.lower()
    assert "on torch 2.13.0 (cpu)" in words
    assert "scenario" not in words
    assert "phase" not in words
