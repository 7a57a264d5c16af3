from tests.agent.scripts import DONE


async def test_a_skill_that_is_not_for_the_model_is_loaded_only_at_the_users_word(home, start):
    (folder := home / "skills" / "deploy").mkdir(parents=True)
    (folder / "SKILL.md").write_text("---\ndisable-model-invocation: true\n---\nShip it.")
    use = {"calls": [{"name": "use_skill", "arguments": {"name": "deploy"}}]}
    session, mock = await start(use, DONE, use, DONE)
    await session.run("Read docs/deploy")
    await session.run("/deploy now")
    unasked, asked = mock.results()
    assert unasked.startswith("[error] Only the user") and "Ship it." in asked
    assert "Ship it." in (await session.call("use_skill", name="deploy")).output
