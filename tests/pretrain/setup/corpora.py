"""Corpora with and without copies: real text, and made-up text of the kinds that mislead a rule."""

import csv
from functools import cache
from random import Random

from support import corpus_file, corpus_lines

FOOTER = (
    "This message was sent from the mobile banking app. If you did not send it, please contact "
    "our support team at once."
)


@cache
def queries():
    with corpus_file("banking_train.csv").open(encoding="utf-8") as file:
        texts = list(dict.fromkeys(row["text"].strip() for row in csv.DictReader(file)))
    return Random(0).sample(texts, len(texts))


def wikipedia(count):
    return corpus_lines("en_valid.txt", count)


def proteins():
    return corpus_lines("protein.txt")


def with_footer():
    return [f"{text} {FOOTER}" for text in queries()[:4000]]


def retweets(times, count=300):
    random = Random(0)
    texts = [f"RT @user{random.randrange(10**4)}: {text}" for text in queries()[:count] * times]
    return random.sample(texts, len(texts))


def dna():
    random = Random(0)
    return ["".join(random.choices("ACGT", k=150)) for _ in range(2000)]


def molecules(count=4000):
    parts = ["C", "CC", "N", "O", "C(=O)", "c1ccccc1", "C(C)", "S", "C(Cl)", "C(F)", "C=C", "C(N)"]
    random = Random(0)
    return _distinct("".join(random.choices(parts, k=random.randint(6, 14))) for _ in range(count))


def server_log(count=4000):
    random = Random(0)
    pages = ["index.html", "login", "api/v1/items", "static/app.js", "cart", "search", "help/faq"]
    agents = ["Mozilla/5.0 (X11; Linux x86_64) Firefox/118.0", "curl/8.1.2", "Googlebot/2.1"]
    return [
        f"10.{random.randrange(4)}.{random.randrange(256)}.{random.randrange(256)} - - "
        f"[12/Oct/2023:{at // 3600:02}:{at // 60 % 60:02}:{at % 60:02} +0000] "
        f'"GET /{random.choice(pages)} HTTP/1.1" {random.choice([200, 200, 200, 304, 404])} '
        f'{random.randrange(20_000)} "-" "{random.choice(agents)}"'
        for at in range(0, 7 * count, 7)
    ]


def reports():
    random = Random(0)
    organs = ["liver", "spleen", "left kidney", "right kidney", "pancreas", "gallbladder"]
    findings = ["is unremarkable", "is mildly enlarged", "shows a simple cyst", "is not seen"]
    return [
        f"Patient {random.randrange(10**6)} is a {random.randint(18, 95)} year old "
        f"{random.choice(['man', 'woman'])}. An ultrasound of the abdomen was performed. "
        + " ".join(f"The {each} {random.choice(findings)}." for each in random.sample(organs, 3))
        + f" Blood pressure was {random.randint(95, 180)}/{random.randint(55, 110)} and the pulse "
        f"{random.randint(50, 120)}. Follow-up is advised in {random.randint(2, 12)} weeks."
        for _ in range(3000)
    ]


def product_titles(count=4000):
    choices = (
        "Acme Nordic Zenith Orion Atlas Lumen Vega Terra Pico Summit",
        "Wireless Steel Cotton Folding Portable Waterproof Classic Compact",
        "Kettle Backpack Lamp Speaker Blanket Chair Bottle Keyboard Tent Mirror Drill Scarf",
        "Black White Red Navy Green Grey",
        "Small Medium Large",
    )
    random = Random(0)
    return _distinct(
        " ".join(random.choice(words.split()) for words in choices)
        + f", Pack of {random.randint(1, 12)}, Model {random.randrange(1000)}"
        for _ in range(count)
    )


def _distinct(texts):
    return list(dict.fromkeys(texts))
