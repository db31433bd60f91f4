"""The page, in headless Chromium."""

import json
import re

from playwright.sync_api import expect

import repairgym
from repairgym.actions import format_call
from repairgym.task import Task

from recorded import episode, searched_episode, task

MARKUP = "</script><!--<script>window.ran=1</script><img src=x onerror='window.ran=1'><marquee>&amp;$script"
ODD, ODD_SHOWN = "\x1b[31m\u202e\ud800\0😀", r"\x1b[31m\u202e\ud800\x00😀"
ERROR = {"outcome": "error", "reward": None, "error": "PolicyError: 503"}
RESOLVED = {"outcome": "resolved", "reward": 1.0}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def tile(page, label):
    return page.locator(".tile", has=page.get_by_text(label, exact=True)).locator("strong")


def card(page, title):
    return page.locator(".card", has=page.locator("h2", has_text=re.compile(f"^{title}")))


def test_a_real_rollout_shows_its_calls_patch_reference_and_tests(toy_task, tmp_path, show):
    run = repairgym.rollout([toy_task], "reference", out=tmp_path / "run", backend="native")
    page = show(run.path)
    expect(tile(page, "Resolved")).to_have_text("100%")
    expect(page.locator(".notice")).to_contain_text("not a model's work")
    page.click(".squares a")
    expect(page.locator(".signature b")).to_have_text(
        [call["name"] for x in run[0].turns for call in x.calls]
    )
    expect(page.locator(".turns")).not_to_contain_text("<tool_call>")
    page.keyboard.press("r")
    expect(page.locator(".turns")).to_contain_text("<tool_call>")
    page.keyboard.press("2")
    added = re.findall(r"^\+(?!\+\+).*", toy_task.patch, re.M)
    for title in ("Patch", "Reference"):
        expect(card(page, title).locator(".added span")).to_have_text(added)
    page.keyboard.press("3")
    expect(card(page, "Targets").locator(".badge").first).to_have_text("passed")


def test_an_evaluation_shows_its_verdicts(toy_task, tmp_path, show):
    repairgym.evaluate([toy_task], "gold", out=tmp_path / "eval", backend="native")
    page = show(tmp_path / "eval")
    expect(tile(page, "Resolved")).to_have_text("100%")
    page.click(".squares a")
    expect(card(page, "Patch").locator(".added").first).to_be_visible()
    page.keyboard.press("2")
    expect(card(page, "Targets").locator(".badge").first).to_have_text("passed")


def test_text_is_only_ever_text(write_run, show):
    text, shown = MARKUP + ODD, MARKUP + ODD_SHOWN
    patch = f"diff --git a/{text} b/{text}\n@@ -1 +1 @@\n--- {text}\n+++ {text}\n"
    call = {"name": text, "arguments": {text: text, "__proto__": float("nan")}}
    native = [{"id": "1", "function": {"name": "bash", "arguments": text}}]
    episode = {
        **dict.fromkeys(("instance_id", "repo", "stop_reason", "reason", "outcome"), text),
        "patch": patch,
        "tests": [{"name": text, "status": text, "message": text}],
        "messages": [
            *(said(role, text) for role in ("user", "assistant", "user")),
            said("assistant", None, tool_calls=native, reasoning_content=text),
            said("tool", text),
        ],
        "turns": [{"calls": [call]}],
    }
    page = show(write_run([episode, ERROR | {"error": text}], policy=text))

    def check(*selectors):
        for selector in selectors:
            expect(page.locator(selector).first).to_contain_text(shown)
        assert page.evaluate("[window.ran, document.querySelector('img, marquee, main script')]") == [
            None,
            None,
        ]

    check(".title", ".bar:not(:has(.error))", ".errors", ".settings")
    page.get_by_role("link", name="Episodes", exact=True).click()
    check("td.task", "td.note")
    page.locator("td.task a").first.click()
    check("h1", "details pre", ".turn .prose", ".signature b", ".observation", ".thought")
    check(".turn:nth-child(2) .call", ".turn:nth-child(2) .observation")
    expect(page.locator(".signature").first).to_contain_text("__proto__NaN")
    page.keyboard.press("2")
    check(".diff .file", ".diff .removed", ".diff .added")
    page.keyboard.press("3")
    check(".test code", ".test pre")


def test_errors_stay_out_of_the_figures_and_the_list_can_be_narrowed(write_run, show):
    episodes = [
        RESOLVED | {"stop_reason": "submit"},
        {"sample": 1, "reward": 0.2, "messages": [said("assistant", "look"), said("user", "A Needle")]},
        RESOLVED | {"instance_id": "b", "reward": 0.9},
        ERROR | {"instance_id": "b", "sample": 1},
    ]
    tasks = [Task(instance_id=name, source="pypi:x==1", problem_statement="?") for name in "abc"]
    page = show(write_run(episodes, tasks, samples=2))
    for label, value in {"Resolved": "75%", "pass@2": "100%", "Mean reward": "0.700", "Errors": "1"}.items():
        expect(tile(page, label)).to_have_text(value)
    expect(page.locator(".notice")).to_contain_text("4 of 6 episodes")

    rewards = page.locator("td:nth-child(4)")
    page.locator(".bar").get_by_text("resolved", exact=True).click()
    expect(rewards).to_have_text(["1.000", "0.900"])
    page.get_by_label("outcome").select_option(index=0)
    page.get_by_role("button", name="Reward").click()
    expect(rewards).to_have_text(["1.000", "0.900", "0.200", "–"])
    page.get_by_role("button", name="Reward").click()
    expect(rewards).to_have_text(["0.200", "0.900", "1.000", "–"])

    page.keyboard.type("jj\n")
    expect(page.locator("h1")).to_have_text("bsample 0resolved")
    page.keyboard.press("k")
    expect(page.locator("h1")).to_have_text("asample 1unresolved")
    page.reload()
    expect(page.locator(".observation")).to_have_text("A Needle")
    page.keyboard.press("Escape")
    expect(page.locator("tbody a").first).to_be_focused()

    page.keyboard.type("/needle")
    expect(page.get_by_role("status")).to_have_text("0 of 4 episodes")
    page.get_by_role("checkbox").check()
    expect(rewards).to_have_text(["0.200"])


def test_a_large_run_decodes_and_draws_only_what_is_looked_at(write_run, show):
    turn = [said("assistant", format_call("bash", {"command": "ls"})), said("user", "file\n")]
    huge = {"instance_id": "huge", "messages": [*turn * 3000, said("user", "x" * 3_000_000 + "END")]}
    episodes = [{"instance_id": f"t{number}", "messages": turn} for number in range(999)]
    counting = "window.decoded = 0; DecompressionStream = class extends DecompressionStream { n = decoded++ }"
    page = show(write_run([*episodes, huge]), before=counting)
    expect(tile(page, "Episodes")).to_have_text("1,000")
    page.get_by_role("link", name="Episodes", exact=True).click()
    expect(page.locator("tbody tr")).to_have_count(100)
    assert page.evaluate("decoded") == 1

    page.evaluate("location.hash = 'view=episode&task=huge&turn=150'")
    expect(page.get_by_text("Turn 150", exact=True)).to_be_in_viewport()
    expect(page.locator(".turn")).to_have_count(150)
    assert page.evaluate("decoded") == 2


def test_a_long_text_keeps_its_end_in_view_and_fits_a_narrow_window(write_run, show):
    messages = [said("assistant", "go"), said("user", "x" * 3000 + "MIDDLE" + "x" * 3_000_000 + "END")]
    page = show(write_run([{"instance_id": "n" * 200, "messages": messages}]))
    page.set_viewport_size({"width": 360, "height": 700})
    for link, arrived in ((".squares a", ".turn"), ("text=List", "table"), ("text=Summary", ".tile")):
        page.locator(link).first.click()
        page.wait_for_selector(arrived)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.click(".squares a")
    output = page.locator(".observation")
    expect(output).to_have_text(re.compile(r"^x+Show [\d,]+ more charactersx+END$"))
    output.get_by_role("button").click()
    expect(output).to_contain_text("MIDDLE")


def test_runs_with_nothing_to_plot(write_run, write_training, show):
    expect(show(write_training([])).locator(".empty")).to_have_text("No steps yet.")
    expect(show(write_run([])).locator(".empty")).to_have_text("No episodes yet.")
    page = show(write_run([ERROR]))
    expect(tile(page, "Resolved")).to_have_text("–")
    expect(tile(page, "Mean reward")).to_have_text("–")


def test_tasks_without_tests_enter_no_rate(write_run, show):
    files = [{"path": "a.py", "text": "x\n"}]
    patch = "--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-x\n+y\n"
    task = Task(instance_id="a", problem_statement="?", patch=patch, context_files=files)
    episodes = [{"outcome": "untested", "reward": 0.8}, {"sample": 1, "outcome": "empty_patch"}]
    page = show(write_run(episodes, [task]))
    expect(page.locator(".tile").first).to_have_text("Resolved–these tasks have no tests")
    expect(tile(page, "Mean reward")).to_have_text("0.400")


def test_training_curves(write_training, show):
    rows = [
        {"step": 1, "stage": "sft", "loss": 2.0, "reward": None, "lr": 1e-6},
        {
            "step": 2,
            "stage": MARKUP,
            "loss": float("nan"),
            "reward": 0.1,
            "lr": 1e-6,
            "held_out": {"reward": 0.3},
        },
        {"step": 3, "stage": MARKUP, "loss": -0.5, "reward": 0.4, "lr": 1e-6},
    ]
    page = show(write_training(rows, tail=json.dumps(rows[0])[:9]))
    expect(page.locator(".cards h2")).to_have_text(["reward", "loss1 value not finite", "lr"])
    expect(card(page, "reward").locator(".key")).to_have_text(["training 0.4", "held out 0.3 at 2"])
    expect(card(page, "loss").locator("svg")).to_contain_text(MARKUP)
    card(page, "loss").locator("svg").hover(position={"x": 45, "y": 50})
    expect(card(page, "loss").locator(".legend")).to_have_text("step 1 2")
    assert "NaN" not in page.inner_html(".cards")


def test_a_search_shows_its_tree_and_the_oracle_beside_the_choice(write_run, show):
    failure = {"verifier_failures": [MARKUP], "scored": 4, "abstained": 3, "sampled_tokens": 99}
    found = searched_episode(text=MARKUP, strategy=MARKUP, **failure).model_dump()
    missed = found | {"sample": 1, "outcome": "unresolved", "reward": 0.0}
    page = show(write_run([found, missed]))
    for label, value in {"Resolved": "50%", "Any path resolved": "100%", "Sampled tokens": "198"}.items():
        expect(tile(page, label)).to_have_text(value)
    expect(page.locator(".notice")).to_contain_text(["on 6 of 8 candidates", f"2 of 2 searches: {MARKUP}"])
    page.locator(".squares a").first.click()
    page.get_by_role("link", name="search").click()
    names = ["look", "guess", "submit", "retry", "lost", "nonsense", "fix", "submit"]
    expect(page.locator(".step .name")).to_have_text([name + MARKUP for name in names])
    expect(page.locator(".chosen .name")).to_contain_text(["look", "fix", "submit"])
    expect(page.locator(".node").nth(1).locator(".number")).to_have_text(["3×", "–", "25%"])
    page.locator(".node summary").nth(2).click()
    expect(page.locator(".node .observation")).to_have_text("did submit")
    expect(page.locator(".node .diff")).to_have_text("+guessed")
    assert page.evaluate("[window.ran, document.querySelector('img, marquee, main script')]") == [None, None]


def test_a_pipelines_prompts_open_with_their_answers(write_run, show):
    asked = {"messages": [said("user", "Which files?")], "answers": ["a.py", MARKUP]}
    page = show(write_run([episode(turns=[{"questions": [asked]}]).model_dump()]))
    page.locator(".squares a").first.click()
    page.get_by_text("Prompt 1, with 2 answers").click()
    expect(page.locator(".question pre")).to_have_text(["Which files?", "a.py", MARKUP])
    assert page.evaluate("window.ran") is None


def test_episodes_are_filtered_by_a_later_audit_and_by_tampering(write_run, show):
    episodes = [
        RESOLVED,
        {"instance_id": "b", "tampering": "Forged."},
        {"instance_id": "c", "script_only": True},
    ]
    audit = [task("a", audit_flags=["weak_tests"], mutants_caught=0.25), task("b", mutants_caught=1)]
    page = show(write_run(episodes, list(map(task, "abc"))), audit=audit)
    rates = card(page, "Resolved by audit flag").locator(".bar")
    expect(rates).to_have_text(["weak tests100%", "no flags0%", "not audited0%"])
    page.click("text=Passes that were not believed")
    expect(page.locator("td.task")).to_have_text(["b"])
    page.select_option("[aria-label=tampering]", "none")
    page.select_option("[aria-label=flag]", "weak_tests")
    expect(page.locator("tbody tr")).to_have_text([re.compile("^a.*25%")])
    page.select_option("[aria-label=flag]", "not_audited")
    page.click("td.task >> text=c")
    expect(page.locator(".notice")).to_contain_text("rests on the task's own script")


def test_a_comparison_leads_to_the_episodes_of_both_sides(write_run, show):
    def run(name, *outcomes):
        played = zip((MARKUP, "7", "same", "broken"), outcomes, strict=True)
        own = {"repo": MARKUP, "patch": f"+by {name}\n", "timings": {"policy": 2}}
        return write_run([{"instance_id": x} | own | y for x, y in played], name=name, policy=name + MARKUP)

    old, new = run("old", RESOLVED, {}, {}, ERROR), run("new", {}, RESOLVED, {}, {})
    page = show(new, against=old)
    expect(tile(page, "Won and lost by B")).to_have_text("1 : 1")
    expect(card(page, "Tasks").first.locator("td.task")).to_have_text([MARKUP, "7", "same"])
    expect(card(page, "Cost")).to_contain_text("seconds2 s2 s6 s6 s")
    expect(card(page, "Tasks left out")).to_contain_text("errors: 1broken")
    page.select_option("[aria-label=result]", "won")
    for at, name in enumerate(("old", "new")):
        page.locator(".squares a").nth(at).click()
        expect(page.locator("h1")).to_contain_text("7")
        page.keyboard.press("2")
        expect(card(page, "Patch")).to_contain_text(f"+by {name}")
        page.go_back()
        page.go_back()
        expect(page.locator("td.task")).to_have_text(["7"])
    page.click("text=Summary of A")
    page.click(".bar >> text=error")
    expect(page.locator("td.task")).to_have_text(["broken"])
    assert page.evaluate("window.ran") is None
    assert [x.name for x in new.glob("*.html")] == ["against-old.html"]
