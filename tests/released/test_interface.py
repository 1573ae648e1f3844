from released.interface import REFERENCE, current, pinned

import offline_rl as orl
from offline_rl.models.settings import ModelSettings
from support import tabular
from support.data import SIMPLE, episode
from support.environments import COUNTDOWN
from support.user_code import Events


def requirements(lines):
    pairs = (line.removesuffix(")").split(" requires (") for line in lines if " requires (" in line)
    return [(name, set(required.split(", ")) - {""}) for name, required in pairs]


def test_nothing_that_was_promised_is_gone():
    lines = current()
    gone = pinned() - lines
    assert sorted(line for line in gone if " requires (" not in line) == []
    # Requiring less breaks no program.
    required_now = dict(requirements(lines))
    assert [name for name, required in requirements(gone) if not required_now[name] <= required] == []


def test_nothing_becomes_public_unnoticed():
    assert sorted(current() - pinned()) == [], "To promise these for good, run: python tests/released/interface.py"


def public_instances():
    """An object of each class whose members exist only on instances, made as a user would get it."""
    with orl.DatasetWriter("written", spaces=SIMPLE) as writer:
        writer.add(episode([0, 1, 2]))
    data = orl.OfflineData(writer.dataset, connectors=[], sequences=orl.Sequences(2, 0))
    networks = orl.Networks(data.connectors.network_spaces.observation, data.connectors.layout, ModelSettings())
    events = Events()
    job = orl.Job(
        dataset=writer.dataset,
        algorithm="bc",
        training={"updates": 1},
        evaluation={"env": COUNTDOWN, "episodes": 2},
        callbacks=[events],
        sweep={"seeds": [0], "at_once": 1},
    )
    sweep = orl.sweep(job, progress=False)
    run = tabular.run_of(tabular.GOOD)
    comparison = orl.compare(run, run, tabular.log(40, seed=0), fqe_updates=2, progress=False)
    assessment = comparison.new
    return [
        *(writer, writer.dataset, data, data.connectors, data.connectors.setup, next(data.batches(2))["obs"]),
        *(networks, orl.BC().build(networks), sweep, sweep.runs[0], sweep.runs[0].evaluation),
        *(orl.load_policy(sweep.runs[0].path), events.contexts("train_result")[0]),
        *(orl.promote(sweep.runs[0], name="live", force=True), orl.load_policy("live").act_detailed([[0]])),
        *(comparison, assessment, assessment.verdict, assessment.estimates["is"], orl.OutcomeEstimate()),
        orl.ActionChunk(length=2),
    ]


def test_every_listed_member_exists():
    instances = public_instances()
    for names in REFERENCE["PUBLIC"].values():
        for name, members in names.items():
            public = REFERENCE["named"](name)
            if missing := [member for member in members.split() if not hasattr(public, member)]:
                examples = [instance for instance in instances if isinstance(instance, public)]
                assert examples, f"{name} lacks {missing}, and public_instances has no object of it"
                assert [member for member in missing if not hasattr(examples[0], member)] == [], name
