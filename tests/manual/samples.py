"""Stand-ins for the files that the manual's readers bring. Each is made for the pages that name it."""

import json

import numpy as np
from PIL import Image

import fastnn

WORDS = ["the", "film", "was", "long", "good", "dull", "and", "funny"]


def photo(path, shade=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(list(str(path.name).encode()))
    Image.fromarray(random.integers(shade, shade + 128, (40, 48, 3), np.uint8)).save(path)


def photo_folders(path):
    for shade, name in [(0, "cats"), (120, "dogs")]:
        for number in range(10):
            photo(path / name / f"{number}.jpg", shade)


def sentences(count):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS, 6)) for _ in range(count)]


def book(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(sentences(200)))


def sales(path):
    rows = [f"{at},{['Bonn', 'Ulm'][at % 2]},{40 + at * 7 % 50}.5,{900 + at * 37}" for at in range(60)]
    path.write_text("\n".join(["id,town,area,price", *rows]))


def reviews(path):
    path.write_text("\n".join(["review,stars", *(f"{text},{at % 3 + 1}" for at, text in enumerate(sentences(40)))]))


def conversations(path):
    turns = (
        [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}] for text in sentences(40)
    )
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))


def trained(model, source, **data):
    def make(path):
        path.parent.mkdir(exist_ok=True)
        SAMPLES[source](own := path.with_name(f"{path.name}-{source}"))
        config = {"model": model, "data": {"path": own, **data}, "device": "cpu"}
        fastnn.train(config, out=path)

    return make


TINY = {"depth": 1, "heads": 2, "width": 16, "context": 16}
SAMPLES = {
    "photo.jpg": photo,
    "photos": photo_folders,
    "new-photos": lambda path: photo(path / "one.jpg"),
    "book.txt": book,
    "books": lambda path: book(path / "one.txt"),
    "sales.csv": sales,
    "new-sales.csv": sales,
    "reviews.csv": reviews,
    "chats.jsonl": conversations,
    "other-photos": photo_folders,
}
# For the pages that use these runs and do not train them.
RUNS = {
    "runs/pets": trained("mlp", "photos", type="image_folder", size=8),
    "runs/sales": trained("mlp", "sales.csv", type="table", target="price", ignore=["id"]),
    "runs/reviews": trained(
        {"name": "text-classifier", **TINY},
        "reviews.csv",
        type="table",
        text="review",
        target="stars",
        tokenizer="byte",
    ),
    "runs/bard": trained({"name": "gpt", **TINY}, "book.txt", type="text", tokenizer="byte"),
}
