"""Two stages over one dataset, which each machine fetches once.

The first counts a corpus's tokens in 100 calls. The second finds, for each of the 200 commonest, the token
that most often follows it. It runs as it is on a laptop, on a corpus that it writes if it is missing. For the
full size, set `connection`, a gs:// `corpus`, 750 `shards` of 100,000,000 `tokens` (150 GB), and `batch_size` 1.
"""

import os
from pathlib import Path

import pendulum
from airflow.sdk import Param, dag, task

from stagewise import Cached, File, current, stage
from stagewise.exceptions import ConfigError

VOCABULARY = 1000
SLICES = 100
COMMONEST = 200
OPTIONS: dict = {"on": "{{ params.connection }}", "cpu": 1, "batch_size": "{{ params.batch_size }}"}


def make_shard(number: int, tokens: int):
    """Tokens with Zipf's frequencies, half of which depend on the one before."""
    import numpy

    shard = (numpy.random.default_rng(number).zipf(1.2, tokens) % VOCABULARY).astype("uint16")
    shard[1::2] = (shard[:-1:2] * 7 + shard[1::2] % 3) % VOCABULARY
    return shard


def shards_in(corpus: Path):
    import numpy

    return (numpy.load(path, mmap_mode="r") for path in sorted(corpus.glob("*.npy")))


@stage(**OPTIONS)
def write_shard(number: int, params: dict) -> None:
    import numpy

    url = f"{params['corpus'].rstrip('/')}/shard-{number}.npy"
    try:
        print(f"{url} is there, with {File(url).size:,} bytes.")
    except ConfigError:
        numpy.save(current().scratch / "shard.npy", make_shard(number, params["tokens"]))
        current().keep(current().scratch / "shard.npy", to=url)


@stage(**OPTIONS)
def count(part: int, corpus: Path):
    import numpy

    parts = (numpy.array_split(shard, SLICES)[part] for shard in shards_in(corpus))
    return sum(numpy.bincount(tokens, minlength=VOCABULARY) for tokens in parts)


@stage(**OPTIONS)
def follower(token: int, corpus: Path) -> int:
    import numpy

    following = (shard[1:][shard[:-1] == token] for shard in shards_in(corpus))
    return int(sum(numpy.bincount(tokens, minlength=VOCABULARY) for tokens in following).argmax())


@task(multiple_outputs=True)
def choices(params=None) -> dict:
    return {"shards": list(range(params["shards"])), "machines": params["machines"] or None}


@task
def commonest(counts) -> list[int]:
    return (-sum(counts)).argsort(kind="stable")[:COMMONEST].tolist()


@task
def report(followers) -> list[list[int]]:
    pairs = [[arguments["token"], after] for arguments, after in followers.items()]
    print(f"The commonest token is {pairs[0][0]}, and {pairs[0][1]} most often follows it.")
    return pairs


@dag(
    schedule=None,
    start_date=pendulum.datetime(2026, 1, 1, tz="UTC"),
    params={
        "connection": Param("stagewise_default", type="string", description="Where the stages run."),
        "corpus": Param(f"{os.environ.get('AIRFLOW_HOME', '~/airflow')}/examples/corpus", type="string"),
        "shards": Param(4, type="integer", minimum=1),
        "tokens": Param(250_000, type="integer", minimum=SLICES, description="In each shard."),
        "batch_size": Param(50, type="integer", minimum=1),
        "machines": Param(None, type=["null", "array"], description="The names of the machines to use."),
    },
)
def sticky_stages():
    chosen, corpus = choices(), Cached("{{ params.corpus }}")
    counts = count.override(require=chosen["machines"]).partial(corpus=corpus).expand(part=range(SLICES))
    write_shard.expand(number=chosen["shards"]) >> counts
    tokens = commonest(counts)
    report(follower.override(require=chosen["machines"]).partial(corpus=corpus).expand(token=tokens))


sticky_stages()
