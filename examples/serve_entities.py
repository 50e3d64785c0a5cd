"""Named entities over HTTP, as a chain of three: FastAPI, a tokeniser, and an autoscaled BERT.

    python examples/serve_entities.py                      # serves, and checks its own answers
    mesh serve run examples/serve_entities.yaml -d examples
    curl localhost:8000/entities --json '{"text": "Ada Lovelace met Charles Babbage in London."}'

It needs the `serve` extra, torch and transformers, and downloads `dslim/bert-base-NER` (430 MB)
from Hugging Face.
"""

import argparse
import asyncio
import itertools
import json
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field

from mesh import serve

MODEL = "dslim/bert-base-NER"
MOST_TOKENS = 512  # All that BERT can read at once.
TEXTS = [
    "Ada Lovelace met Charles Babbage in London.",
    "Siemens and Airbus will build a plant near Toulouse, Angela Merkel said on Monday.",
    "nothing here has a name",
    "The Brazilian striker Marta left Orlando Pride for a week to play at the Olympic Games.",
    "Zoë flew from São Paulo to Reykjavík.",
    "Grace Hopper served in the United States Navy, and later advised Digital Equipment.",
]

api = FastAPI(title="Named entities")


class Document(BaseModel):
    text: str = Field(max_length=100_000)


class TooLongError(ValueError):
    pass


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=32)
class Tokeniser:
    def __init__(self, model: str):
        from transformers import AutoTokenizer

        self.tokeniser = AutoTokenizer.from_pretrained(model)

    async def __call__(self, text: str) -> dict:
        encoded = self.tokeniser(text, return_offsets_mapping=True, verbose=False)
        if (count := len(encoded["input_ids"])) > MOST_TOKENS:
            raise TooLongError(f"The text has {count} tokens, and the model reads {MOST_TOKENS}.")
        spans = encoded["offset_mapping"]
        return {"ids": encoded["input_ids"], "spans": spans, "words": encoded.word_ids()}


@serve.deployment(
    ray_actor_options={"num_cpus": 0.5},  # With "num_gpus": 0.25, four replicas share a GPU.
    max_ongoing_requests=16,
    max_queued_requests=512,
    autoscaling_config={
        "min_replicas": 1,
        "max_replicas": 2,
        "target_ongoing_requests": 8,
        "look_back_period_s": 3,
        "upscale_delay_s": 1,
        "downscale_delay_s": 60,
    },
)
class Tagger:
    def __init__(self, model: str):
        import torch
        from transformers import AutoModelForTokenClassification

        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = AutoModelForTokenClassification.from_pretrained(model).to(device).eval()
        self.model.requires_grad_(False)

    @serve.batch(max_batch_size=8, batch_wait_timeout_s=0.01)
    async def __call__(self, documents: list[dict]) -> list[dict]:
        # On a thread, so that the next batch can gather meanwhile.
        labels = await asyncio.to_thread(self.label, [each["ids"] for each in documents])
        served = {"replica": serve.get_replica_context().replica_tag, "batch": len(documents)}
        pairs = zip(documents, labels, strict=True)
        return [{"entities": group(document, row), **served} for document, row in pairs]

    def label(self, rows: list[list[int]]) -> list[list[str]]:
        import torch

        width, config = max(map(len, rows)), self.model.config
        ids = [row + [config.pad_token_id] * (width - len(row)) for row in rows]
        mask = [[1] * len(row) + [0] * (width - len(row)) for row in rows]
        inputs = (torch.tensor(each, device=self.model.device) for each in (ids, mask))
        best = self.model(*inputs).logits.argmax(-1).tolist()
        return [[config.id2label[number] for number in row] for row in best]


def group(document: dict, labels: list[str]) -> list[dict]:
    """Joins tokens into entities. A word takes the label of its first token."""
    entities, last_word, inside = [], None, False
    for word, (start, end), label in zip(
        document["words"], document["spans"], labels, strict=False
    ):
        if word is None:
            continue
        if word != last_word:
            mark, _, kind = label.partition("-")
            continues = inside and mark == "I" and entities[-1]["kind"] == kind
            inside, last_word = label != "O", word
            if inside and not continues:
                entities.append({"kind": kind, "start": start})
        if inside:
            entities[-1]["end"] = end
    return entities


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=1000)
@serve.ingress(api)
class Entities:
    def __init__(self, tokeniser, tagger):
        self.tokeniser, self.tagger = tokeniser, tagger

    @api.post("/entities")
    async def entities(self, document: Document):
        try:
            answer = await self.tagger.remote(self.tokeniser.remote(document.text))
        except TooLongError as error:
            raise HTTPException(422, error.args[0]) from None
        for entity in answer["entities"]:
            entity["text"] = document.text[entity["start"] : entity["end"]]
        return answer


def build(arguments: dict) -> serve.Application:
    model = arguments.get("model", MODEL)
    return Entities.bind(Tokeniser.bind(model), Tagger.bind(model))


def ask(port: int, text: str) -> dict:
    body, headers = json.dumps({"text": text}).encode(), {"content-type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/entities", body, headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def main() -> None:
    from transformers import pipeline

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port

    direct = pipeline("ner", model=MODEL, aggregation_strategy="first")
    expected = {t: [(e["entity_group"], e["start"], e["end"]) for e in direct(t)] for t in TEXTS}
    serve.start(http_options={"port": port}, logging_config={"enable_access_log": False})
    serve.run(build({}))
    for text in TEXTS:
        print(text, [(each["kind"], each["text"]) for each in ask(port, text)["entities"]])

    answers, texts = [], TEXTS * 16
    with ThreadPoolExecutor(32) as clients:  # Enough to call for a second replica.
        while len({answer["replica"] for answer in answers}) < 2 and len(answers) < 10_000:
            answers += clients.map(lambda text: ask(port, text), texts)
    found = [[(e["kind"], e["start"], e["end"]) for e in each["entities"]] for each in answers]
    wrong = sum(spans != expected[text] for spans, text in zip(found, itertools.cycle(texts)))
    replicas, largest = {each["replica"] for each in answers}, max(a["batch"] for a in answers)
    print(f"{len(answers)} answers from {len(replicas)} replicas, in batches of up to {largest}.")
    print(f"{wrong} differ from the model called directly.")
    serve.shutdown()
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
