"""The rules by which the endpoint ranks models, over offers that would take many machines."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import UNSET
from msgspec.structs import replace

from soba.core.hub_responses import MachineInfo
from soba.core.models import Pricing
from soba.core.offers import (
    FORMAT_FEATURES,
    MachineOffers,
    OfferedEmbeddingModel,
    OfferedModel,
    RuntimeOffer,
)
from soba.gateway.request_needs import fewest_input_tokens
from soba.hub.completion_routing import choices_of
from soba.hub.errors import ApiError
from soba.hub.model_ranking import rank_models
from soba.hub.user_offers import UserOffers
from soba.routing.model_match import ModelQuery, split_model_name
from soba.routing.model_needs import ModelNeeds

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
FEATURES = tuple(FORMAT_FEATURES.values())


def model(name, price=None, window=100_000, **facts):
    pricing = Pricing(*price) if price else None
    return OfferedModel(name, context_window=window, pricing=pricing, **facts)


def offer(name, *models, embeds=(), **fields):
    """Its default is its first model."""
    usual = {"cost_class": "local", "features": FEATURES, "default_model": models and models[0].id}
    embedding = tuple(map(OfferedEmbeddingModel, embeds))
    fields = usual | {"models": models, "embedding_models": embedding} | fields
    return RuntimeOffer(id=name, name=name, **{"family": "model"} | fields)


def hosted(name, *models, **fields):
    return offer(name, *models, cost_class="hosted", **fields)


def machine(name, *offers, online=True, shared=False):
    return MachineInfo(name, name, online, shared, offers, (), None, None)


def choices(name, machines=(), hub=(), user="ann", tokens=10, **needs):
    offers = UserOffers(user, list(machines), MachineOffers(tuple(hub)), tuple(hub))
    runtime, wanted = split_model_name(name, offers.runtime_ids())
    sized = ModelNeeds(most_tokens=tokens, fewest_tokens=lambda: tokens // 2, **needs)
    query = ModelQuery(runtime=runtime, model=wanted, accept=("local", "hosted"), needs=sized)
    return choices_of(name, rank_models(offers, query))


def chosen(*arguments, **keywords):
    """The best match, or the error's code and message."""
    try:
        best = choices(*arguments, **keywords)[0]
    except ApiError as error:
        return f"{error.code}: {error}"
    return f"{best.runtime}/{best.model}"


def test_a_built_in_providers_name_begins_a_bare_name_unless_the_user_has_it():
    studio = machine("a", offer("lmstudio", model("openai/gpt-oss-20b")))
    assert chosen("openai/gpt-oss-20b", [studio]) == "lmstudio/openai/gpt-oss-20b"
    asleep = machine("b", offer("openai", model("gpt")), online=False)
    assert chosen("openai/gpt-oss-20b", [studio, asleep]).startswith("no_runtime")


def test_a_model_that_has_a_runtimes_name_is_pointed_to():
    local = machine("a", offer("ollama", model("mistral:latest")))
    asleep = machine("b", offer("mistral", model("large")), online=False)
    assert "send `ollama/mistral:latest`" in chosen("mistral", [local, asleep])


def test_an_older_workers_model_comes_after_one_that_is_known_to_do():
    old = machine("a", offer("ollama", model("old", window=100), features=UNSET))
    new = machine("b", offer("lab", model("new", vision=True)))
    for needs in ({"images": True}, {"tokens": 1000}):
        assert [one.model for one in choices("auto", [old, new], **needs)] == ["new", "old"]


def test_an_agents_models_never_match():
    agent = machine("a", offer("agent", model("sonnet"), family="agent"))
    for name in ("sonnet", "agent/sonnet", "auto"):
        assert chosen(name, [agent]).startswith("no_runtime")


def test_unknown_vision():
    unknown, blind, sees = (
        model("unknown"),
        model("blind", vision=False),
        model("sees", vision=True),
    )

    def pick(name, *models):
        house = hosted("house", model("sure", (1, 1), vision=True))
        return chosen(name, [machine("a", offer("lab", *models))], [house], images=True)

    assert pick("auto", unknown, sees) == "lab/sees"
    assert pick("unknown", unknown, sees) == "lab/unknown"
    assert pick("auto", unknown) == "lab/unknown"  # a doubt leads to no bill
    assert pick("lab", blind, unknown).startswith("no_runtime")
    assert pick("lab", blind, replace(sees, cost_class="own-key")).startswith("no_runtime")


def test_a_metered_stand_in_costs_no_more_than_the_default():
    default = model("default", (2, 8), vision=False)
    dearer = [model("in", (3, 1), vision=True), model("out", (1, 9), vision=True)]
    cheaper = [model("tiny", (0, 0), vision=True), model("near", (2, 7), vision=True)]
    assert "no vision" in chosen("auto", hub=[hosted("h", default, *dearer)], images=True)
    assert chosen("auto", hub=[hosted("h", default, *dearer, *cheaper)], images=True) == "h/near"
    unsure, dear = hosted("unsure", model("m", (1, 1))), hosted("dear", *dearer)
    assert chosen("auto", hub=[unsure, dear], images=True) == "unsure/m"
    assert chosen("m", hub=[hosted("dear", model("m", (5, 5))), unsure]) == "unsure/m"


def test_with_no_default_only_a_free_model_is_chosen():
    models = model("b", (1, 1)), model("a", (1, 1), tools=False)
    assert chosen("auto", [machine("m", offer("lab", *models, default_model=None))]) == "lab/b"
    assert "as in `h/b`" in chosen("auto", hub=[hosted("h", *models, default_model=None)])


@seeded
@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.randoms())
def test_a_growing_conversation_moves_only_to_larger_windows(windows, random):
    models = [model(f"m{index}", window=size * 100) for index, size in enumerate(windows)]
    used = []
    for tokens in range(50, max(windows) * 200, 150):
        random.shuffle(models)  # as a local server's listing changes
        lab = machine("a", offer("lab", *models, default_model="m0"))
        used.append(int(choices("auto", [lab], tokens=tokens)[0].model[1:]))
    assert used[0] == 0 and len(set(used)) <= 2
    assert [windows[index] for index in used] == sorted(windows[index] for index in used)
    assert chosen("auto", [lab], tokens=max(windows) * 200 + 2).startswith("context_length")


def test_a_user_keeps_one_model_while_the_load_is_spread():
    pool = [machine(f"m{n}", offer("lab", model("ab"[n % 2])), shared=True) for n in range(4)]
    firsts = {choices("auto", pool)[0] for _ in range(100)}
    assert len({one.model for one in firsts}) == 1 and len(firsts) == 2
    assert {chosen("auto", pool, user=f"u{n}") for n in range(20)} == {"lab/a", "lab/b"}
    own = [replace(one, shared=False) for one in pool[:2]]
    assert chosen("auto", own) == chosen("auto", own[::-1])
    assert choices("auto", [*pool[2:], own[1]])[0].machine == "m1"


def test_embeddings_have_one_model_wherever_they_are_made():
    ollama = offer("ollama", model("chat"), embeds=["nomic:latest", "other:latest"])
    two = [machine("a", ollama), machine("b", ollama)]
    found = choices("nomic", two, embeddings=True)
    assert [(one.machine, one.model) for one in found] == [(m, "nomic:latest") for m in "ab"]
    asleep = machine("c", offer("lmstudio", embeds=["nomic"]), online=False)
    message = chosen("nomic", [*two, asleep], embeddings=True)
    assert message.startswith("ambiguous_model")
    assert "lmstudio/nomic, ollama/nomic:latest" in message
    assert chosen("lmstudio/nomic", [*two, asleep], embeddings=True).startswith("no_runtime")
    for name in ("auto", "ollama"):
        assert "This user has: ollama/nomic:latest" in chosen(name, two, embeddings=True)
    assert chosen("chat", two, embeddings=True).startswith("wrong_model_type: `chat` is a chat")
    assert chosen("nomic", two).startswith("wrong_model_type: `nomic` is an embedding")


@pytest.mark.parametrize(
    ("part", "tokens"),
    [
        ({"type": "text", "text": "one  two\n" + " " * 10_000}, 2),
        ({"type": "text", "text": "字" * 1600}, 100),
        ({"type": "tool_result", "content": [{"type": "text", "text": "a b c"}]}, 3),
        ({"type": "document", "source": {"type": "base64", "data": "A" * 10_000}}, 0),
        ({"type": "thinking", "thinking": "a b c", "signature": "A" * 10_000}, 0),
        ({"type": "reasoning", "content": [{"text": "a b c"}], "encrypted_content": "A" * 99}, 0),
    ],
)
def test_the_low_estimate_counts_only_text_that_reaches_the_model(part, tokens):
    assert fewest_input_tokens({"messages": [{"role": "user", "content": [part]}]}) == tokens


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"truncation": "auto"}, 0),
        ({"truncation": "disabled"}, 3),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, 0),
        ({"context_management": {"edits": [{"type": "clear_thinking_20251015"}, None]}}, 3),
    ],
)
def test_an_input_that_the_provider_may_shorten_is_never_too_long(fields, tokens):
    assert fewest_input_tokens({"input": "a b c", **fields}) == tokens


def test_a_huge_input_is_not_counted_to_its_end():
    assert 1_050_000 < fewest_input_tokens({"input": "a " * 10_000_000}) < 1_200_000
