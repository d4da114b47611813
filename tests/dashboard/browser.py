"""Drives the dashboard in Chromium: `browser.py SCENARIO URL`, beside the run folders."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from playwright.sync_api import Locator, Page, expect, sync_playwright

# Only a hang takes this long.
DEADLINE_MS = 300_000
NO_BACKGROUND_TRAFFIC = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def rows(path: str) -> list[Any]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def chart(page: Page, title: str) -> Locator:
    found = page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))
    found.scroll_into_view_if_needed()
    return found


def point_at(page: Page, figure: Locator, share: float) -> None:
    box = figure.locator(".plot").bounding_box()
    assert box
    page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2)


def fits_a_phone(page: Page) -> None:
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size({"width": 1280, "height": 800})


def live(page: Page) -> None:
    """The run in `out` is held at step 2, and ends at step 9 or later."""
    expect(chart(page, "Reward").locator("circle")).to_have_count(2)
    expect(page.locator(".title .pill")).to_have_text("running")
    Path("allowed").write_text("4")
    held_out = page.locator(".tile", has_text="Held-out reward")
    expect(held_out).to_contain_text("since rolled back")
    Path("allowed").write_text("8")
    expect(chart(page, "Reward").locator("circle")).to_have_count(8)
    expect(held_out).not_to_contain_text("rolled back")
    point_at(page, chart(page, "Reward"), 0.99)
    reward = [row["train/reward"] for row in rows("out/metrics.jsonl") if "train/reward" in row][-1]
    expect(page.locator(".tip small")).to_have_text("Step 8")
    assert abs(float(page.locator(".tip b").inner_text()) - reward) <= 0.051
    for title in ["Held-out reward", "Loss", "Entropy", "Sampler–trainer gap", "Staleness", "Length"]:
        expect(chart(page, title).locator("circle").first).to_be_attached()
    expect(chart(page, "Where the time goes").locator("polygon")).to_have_count(3)
    expect(page.locator("td .pill")).to_have_text(["kept", "rolled back", "starting policy"])
    expect(page.locator(".warning", has_text="Replies are cut off")).to_be_visible()
    expect(page.locator(".facts h3")).to_have_text(["16 groups accepted", "Roles"])
    expect(page.locator("dd", has_text="command")).to_have_text("command running")
    fits_a_phone(page)

    page.get_by_role("link", name="Groups").click()
    expect(page.locator(".group")).to_have_count(16)
    page.locator(".group summary").first.click()
    logged = sorted(rows("out/samples/train.jsonl")[-4:], key=lambda row: -row["score"])
    expect(page.locator(".reply .reward")).to_have_text([f"{row['score']:.0f}" for row in logged])
    replies = [row["messages"][-1]["content"] for row in logged]
    assert page.locator(".reply pre").all_text_contents() == replies
    assert all("<img src=x onerror=" in reply for reply in replies)
    expect(page.locator(".group[open] .asked")).to_contain_text("<script>")
    assert page.locator("main img, main script").count() == 0
    fits_a_phone(page)

    page.get_by_label("Step").fill("3")
    expect(page.locator(".group .step")).to_have_text(["Step 3"] * 2)
    page.get_by_label("Step").fill("")
    page.get_by_label("Search prompts and replies").fill("<SCRIPT>b(")
    expect(page.locator(".asked mark")).to_have_text(["<script>b("] * 8)
    page.get_by_label("Order").select_option("lowest")
    expect(page.get_by_role("status")).to_have_text("8 groups, those with the lowest reward")
    page.reload()
    expect(page.locator(".asked mark")).to_have_text(["<script>b("] * 8)
    means = [float(text) for text in page.locator(".group .mean").all_text_contents()]
    assert means == sorted(means) and means[0] < means[-1]
    page.get_by_label("Split").select_option("eval")
    expect(page.get_by_role("status")).to_have_text("No logged group matches.")

    page.get_by_label("Search prompts and replies").fill("held 2")
    expect(page.locator(".group")).to_have_count(3)
    page.locator(".group summary").first.click()
    page.get_by_role("link", name="This item across steps and runs").click()
    expect(page.locator(".column h4")).to_have_text(["Step 0", "Step 4", "Step 8"])
    expect(page.locator("section > .prompt")).to_have_text("held 2")
    fits_a_phone(page)


def ending(page: Page) -> None:
    """The run in `out` is held at step 2. It ends once `watching` exists, and then `ended` says how."""
    expect(page.locator(".title .pill")).to_have_text("running")
    expect(page.locator(".tile").first).to_contain_text(" left")
    Path("watching").touch()
    expect(page.locator("#problem")).to_contain_text("The server does not answer")
    while not Path("ended").exists():
        page.wait_for_timeout(20)
    state, why = Path("ended").read_text().split(" ", 1)
    assert page.locator(".title .pill").inner_text() == state
    assert " left" not in page.locator(".tile").first.inner_text()
    if state == "finished":
        # The last evaluation, of step 9, is in a figure and in a chart. So is the last step, out of sight.
        assert page.locator(".tile strong").nth(2).inner_text().startswith("6 ± 0")
        assert chart(page, "Held-out reward").locator("circle").count() == 4
        assert chart(page, "Throughput").locator("circle").count() == 9
    else:
        assert why in page.locator(".ending").inner_text()
    if state == "failed":
        warning = page.locator(".warning", has_text="Rollouts are failing").inner_text()
        assert "`command`" in warning and "the reward is broken" in warning


def failures(page: Page) -> None:
    """The reward of the run in `out` has come to raise errors."""
    expect(page.locator(".title .pill")).to_have_text("failed")
    page.get_by_role("link", name="Groups").click()
    page.get_by_label("Kind").select_option("failed")
    expect(page.locator(".group .asked").first).to_contain_text("the reward is broken")


def arrival(page: Page) -> None:
    """The folder is empty until `watching` exists."""
    expect(page.locator(".empty")).to_contain_text("There is no run to show yet")
    Path("watching").touch()
    expect(page.locator(".title .pill")).to_have_text("finished")
    expect(chart(page, "Held-out accuracy").locator("polygon")).to_have_count(1)
    point_at(page, chart(page, "Held-out accuracy"), 0.99)
    expect(page.locator(".tip b").first).to_contain_text("% ± ")
    colors = [
        chart(page, title).locator(".legend span", has_text="synthetic").locator("i").get_attribute("style")
        for title in ["Reward", "Wasted sampling: flat groups"]
    ]
    assert colors[0] == colors[1]


def imitation(page: Page) -> None:
    """The run in `out` is of SFT, and was extended after step 2 at another rate."""
    expect(chart(page, "Loss").locator("circle")).to_have_count(4)
    expect(page.get_by_role("heading", name="Reward", exact=True)).to_have_count(0)
    expect(page.locator("tr", has_text="optimizer.learning_rate").locator("td")).to_have_text(
        ["2", "optimizer.learning_rate", "0.001", "0.002"]
    )
    best = json.loads(Path("out/steps/index.json").read_text())["best"]
    expect(page.locator(".tile", has_text="Held-out loss")).to_contain_text(f"the best was step {best}")


def replaced(page: Page) -> None:
    """The first held-out item of the run in `out` was replaced after step 1."""
    page.get_by_role("link", name="Held-out item").click()
    expect(page.locator("section > .prompt, .column h4")).to_have_text(
        ["held 1", "Step 0", "Step 1", "another", "Step 2"]
    )


def finished(page: Page) -> None:
    """`long` has 100,000 steps, and `out` has 6 steps of two environments at another rate."""
    expect(page.locator("tbody tr")).to_contain_text(["100,000", "6 of 6"])
    figure = chart(page, "Reward: judge")
    expect(figure.locator(".legend span")).to_contain_text(["long", "out"])
    expect(figure.locator("circle")).to_have_count(1)
    for index in range(page.locator("figure").count()):
        page.locator("figure").nth(index).scroll_into_view_if_needed()
        expect(page.locator("figure").nth(index).locator("svg")).to_be_attached()
    sizes = page.evaluate("performance.getEntriesByType('resource').map((entry) => entry.encodedBodySize)")
    assert max(sizes) < 40_000, max(sizes)
    assert page.locator("*").count() < 4_000
    fits_a_phone(page)

    page.get_by_role("link", name="Recipe").click()
    expect(page.locator("tbody").first.locator("td")).to_have_text(
        ["optimizer.learning_rate", "0.5", "0.001"]
    )

    color = page.get_by_role("link", name="out", exact=True).locator("i").get_attribute("style")
    for _ in range(2):
        page.get_by_role("link", name="long", exact=True).click()
        page.wait_for_timeout(100)
        assert page.get_by_role("link", name="out", exact=True).locator("i").get_attribute("style") == color
    page.get_by_role("link", name="out", exact=True).click()
    page.get_by_role("link", name="All metrics").click()
    page.get_by_label("Filter by name").fill("train/loss")
    expect(page.locator("figure")).to_have_count(1)
    expect(page.locator("figure polygon")).to_have_count(1)
    point_at(page, page.locator("figure"), 0.5)
    expect(page.locator(".tip small")).to_contain_text("Mean of steps ")
    page.mouse.down()
    point_at(page, page.locator("figure"), 0.6)
    page.mouse.up()
    page.reload()
    expect(page.locator("figure text", has_text="50k")).to_be_attached()
    expect(page.locator("figure text", has_text="100k")).to_have_count(0)
    page.get_by_role("button", name="show all").click()

    # What a resume does.
    with open("runs/long/metrics.jsonl", "r+b") as log:
        log.truncate(sum(len(log.readline()) for _ in range(5)))
    expect(page.locator("figure circle")).to_have_count(5)


with sync_playwright() as playwright:
    scenario, url = sys.argv[1:]
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=NO_BACKGROUND_TRAFFIC)
    tab = browser.new_page(viewport={"width": 1280, "height": 800})
    tab.set_default_timeout(DEADLINE_MS)
    expect.set_options(timeout=DEADLINE_MS)
    faults: list[str] = []
    tab.on("pageerror", lambda error: faults.append(str(error)))
    tab.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
    tab.on("request", lambda request: None if request.url.startswith(url) else faults.append(request.url))
    tab.goto(url)
    scenarios = (live, finished, ending, failures, arrival, imitation, replaced)
    {it.__name__: it for it in scenarios}[scenario](tab)
    # A server that has ended answers nothing.
    faults = [fault for fault in faults if scenario != "ending" or "net::ERR_" not in fault]
    assert not faults, faults
