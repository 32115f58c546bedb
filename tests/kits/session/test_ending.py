from durafold.kits.session.model import session


def has_ended(engine):
    return session.final(engine.state(session, "main"))


def test_a_closed_session_has_ended_and_its_name_works_after_the_erasure(engine, main):
    main.open("a")
    assert not has_ended(engine)
    main.close()
    assert has_ended(engine)
    assert engine.erase(session, "main")
    assert main.open("b").open
    assert not has_ended(engine)
