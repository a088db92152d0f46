"""This runs last, and leaves the service one replica short."""

import json

import psutil

from tests.support.models import assert_exact, assert_row_exact, with_adapter
from tests.support.service import START_SECONDS, openai_client, wait_for
from tests.support.stops import first_stop, plain_tokens


def say_more(episode, messages):
    with openai_client(episode.url, episode.key) as api:
        patient = api.with_options(max_retries=60, timeout=START_SECONDS)
        said = patient.chat.completions.create(model="any", messages=messages).choices[0].message
    messages += [said, messages[0]]


def test_samples_go_on_elsewhere_and_the_replacement_reads_the_push(
    service, client, base, tokenizer, name, pool
):
    model = with_adapter(base, seed=1)
    client.push(name, model)
    greedy = {"temperature": 0, "max_tokens": 260, "allowed_token_ids": plain_tokens(tokenizer)}
    (whole,) = client.rollout([[5, 6]], policy=name, **greedy)[0].samples
    # The replica dies in the middle of this string.
    stop = tokenizer.decode(whole.token_ids[2:])[:900]
    stops_at = first_stop(tokenizer, whole.token_ids, stop)
    prompts = [{"token_ids": [5, 6], "sampling": greedy | {"stop": [stop]}}] * 12
    prompts += [[7 + index] for index in range(12)]
    prompts += [{"token_ids": [9], "sampling": {"presence_penalty": 1e-6}}] * 8
    victim, survivor = service.wait_until_idle().replicas
    engine = psutil.Process(victim.pid).children(recursive=True)

    def drawn_per_sample():
        (now,) = [each for each in service.status().replicas if each.id == victim.id]
        return (now.generated_tokens - victim.generated_tokens) / max(1, now.running_samples)

    with service.slowed():
        running = pool.submit(client.rollout, prompts, policy=name, max_tokens=200, ignore_eos=True)
        assert wait_for(lambda: (drawn := drawn_per_sample()) > 8 and drawn) < stops_at / 2
        psutil.Process(victim.pid).kill()
    groups = running.result()

    for group in groups[:12]:
        assert (group.samples[0].token_ids, group.samples[0].stop_reason) == (
            whole.token_ids[:stops_at],
            stop,
        )
    assert_exact(model, groups[12:], 1)
    assert [len(group.samples[0].token_ids) for group in groups[12:]] == [200] * 20
    wait_for(lambda: not set(engine) & set(service.processes()))

    # Now the other one's engine dies, and leaves its samples to the first one's replacement.
    (core,) = [each for each in psutil.Process(survivor.pid).children() if "Core" in each.name()]
    episode = client.episode(policy=name, max_tokens=150, ignore_eos=True)
    service.wait_until_idle()
    with service.slowed():
        messages, before = [{"role": "user", "content": "The"}], service.generated()
        running = pool.submit(say_more, episode, messages)
        wait_for(lambda: service.generated() > before)
        core.kill()
    running.result(START_SECONDS)
    wait_for(lambda: not psutil.pid_exists(survivor.pid))
    wait_for(
        lambda: len({each.id for each in service.status().replicas} - {victim.id, survivor.id}) == 2
    )
    assert '"event": "engine died"' in service.log()

    # The episode also outlives an ingress that dies in its next turn, and the registry.
    logged = [json.loads(line) for line in service.log().splitlines()]
    service.wait_until_idle()
    with service.slowed():
        before = service.generated()
        running = pool.submit(say_more, episode, messages)
        wait_for(lambda: service.generated() > before)
        for pid in {each["pid"] for each in logged if each["part"] in ("ingress", "registry")}:
            psutil.Process(pid).kill()
    running.result(START_SECONDS)
    with service.client(retry_seconds=START_SECONDS) as patient:
        (row,) = patient.get_episode(episode.id).trajectories
    assert sum(row.loss_mask) == 300
    assert_row_exact({1: model}, row)
