"""Getting about the HTML report: the filter, the address, the keyboard and a screen reader."""

import pytest
import report_samples as samples
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By

from harness.results import Report


@pytest.mark.parametrize("word", ["gradient_norm", "layers.20.weight"])
def test_the_filter_finds_every_state_that_differs(show, word):
    results = [samples.differing(f"case-{number}", *["exp_avg"] * 20) for number in range(60)]
    for result in results[0], results[59]:
        result.checks += samples.differing("", *["fp32"] * 20, "gradient_norm", check="reference").checks
    results[0].verdict = "xfailed"
    page = show(Report(results=results))
    page.find("[type=search]").send_keys(word)
    assert page.visible(".title > b") == ["case-59", "case-0"]
    assert page.visible(".causes a") == ["case-59"]


@pytest.mark.parametrize("has_clipboard", [True, False])
def test_the_replay_command_is_reached_and_copied_by_keyboard(show, has_clipboard):
    report = samples.real()
    report.results[0].replay += f" --case {has_clipboard}"
    page = show(report)
    if not has_clipboard:
        page.run("Object.defineProperty(navigator, 'clipboard', {value: undefined})")
    page.run("document.querySelector('.replay').previousElementSibling.firstElementChild.focus()")
    page.press(Keys.TAB, Keys.ENTER)
    page.wait_until("document.activeElement.textContent == 'Copied'")
    page.press(Keys.TAB)
    assert page.browser.switch_to.active_element.accessible_name == "Replay command"
    assert page.visible(".replay button") == ["Copy"]
    page.find("[type=search]").send_keys(Keys.CONTROL, "v")
    assert page.find("[type=search]").get_attribute("value") == report.results[0].replay


@pytest.mark.parametrize("link", [".grid tr:last-child .mark", ".causes a:last-child", "header a"])
def test_back_returns_to_where_a_link_was_followed(show, link):
    report = samples.of_verdicts(*["failed"] * 15, *["passed"] * 3)
    page = show(report)
    page.run("arguments[0].scrollIntoView({block: 'center'})", page.find(link))
    before = page.run("return scrollY")
    page.find(link).click()
    page.wait_until(f"location.hash && scrollY > {before + 200}")
    page.browser.back()
    page.wait_until(f"!location.hash && scrollY == {before}")


def test_the_address_names_the_case_that_was_opened_last(show):
    page = show(samples.of_verdicts("failed", "failed", "failed"))
    first, second, third = (page.case(f"case-{number}") for number in range(3))
    page.find(".grid .mark").click()
    assert page.run("return location.hash") == first
    page.find(f"{second} > summary").click()
    assert page.run("return location.hash") == second
    assert page.visible(".current .title > b") == ["case-1"]
    page.find(f"{third} > summary").send_keys(Keys.ENTER)
    assert page.run("return location.hash") == third
    page.press(Keys.ENTER)
    assert page.run("return location.hash") == ""


def test_a_link_finds_its_case_on_another_night(show):
    names = ["move[to=a b]", "move[to=a-b]", "長", "短"]
    tonight = show(Report(results=[samples.differing(name, "fp32") for name in names]))
    links = {name: tonight.case(name) for name in names}
    tomorrow = Report(results=[samples.differing(name, "step") for name in ["new", *reversed(names)]])
    for name, link in links.items():
        assert show(tomorrow, anchor=link).visible("[open] > summary .title > b") == [name]


def test_namesakes_have_links_of_their_own(show):
    results = [samples.crashed("same", "KeyError", file=file) for file in ("a.yaml", "b.yaml", "b.yaml")]
    links = show(Report(results=results)).run("return [...document.querySelectorAll('.result')].map(e => e.id)")
    assert len(set(links)) == 3


def test_a_screen_reader_hears_a_name_for_every_mark(show):
    page = show(samples.real())

    def heard(selector):
        return [element.accessible_name for element in page.browser.find_elements(By.CSS_SELECTOR, selector)]

    assert heard(".grid a") == ["stock-muon: failed", "idle-clip: passed, with a note"]
    assert heard("#failures .check [role=img]") == ["failed"]
    assert heard("#filter [type=checkbox]") == ["1 failed", "1 passed"]
    assert not set("".join(heard(".result > summary"))) & set("✕✓▸▾")
