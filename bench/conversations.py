"""Conversations made from a seed: complaints to a shop, answered in a fixed style and with invented facts."""

import random

NAMES = ["Amara", "Ben", "Chen", "Dara", "Elif", "Farid", "Greta", "Hugo", "Ines", "Jonas", "Keiko", "Luis", "Mona"]
ITEMS = ["lamp", "kettle", "bicycle", "jacket", "printer", "camera", "chair", "watch", "blender", "tent", "guitar"]
CITIES = ["Lisbon", "Oslo", "Nairobi", "Lima", "Osaka", "Dublin", "Perth", "Quebec", "Turin", "Seoul", "Austin"]
COMPLAINTS = {
    "shipping": ["has not arrived yet", "was sent to the wrong address", "is three weeks late", "got lost in the post"],
    "repairs": ["is broken", "stopped working after a day", "came with a big crack", "fell apart when I used it"],
    "billing": ["was charged to my card twice", "cost more than the listed price", "is still not refunded"],
}
DESKS = {"shipping": "Marlow", "repairs": "Tindle", "billing": "Okafor"}
"""Invented facts, which only the answers give."""
ASIDES = [
    "I have been your customer for many years.",
    "It was meant to be a birthday present for my sister, and the party is on Saturday.",
    "I tried to call you twice yesterday, but nobody picked up the phone.",
    "Honestly, I expected better.",
    "I am travelling next week, so I would like to have this settled before I leave.",
    "Please let me know what happens next.",
]


def conversation(rng):
    messages, name, city = [], rng.choice(NAMES), rng.choice(CITIES)
    for turn in range(rng.choice([1, 1, 1, 2])):
        item, team = rng.choice(ITEMS), rng.choice(list(COMPLAINTS))
        opening = rng.choice([f"Hello, I am {name} from {city}.", f"This is {name}, writing from {city}."])
        complaint = f"The {item} that I ordered {rng.choice(COMPLAINTS[team])}."
        asked = ["One more thing." if turn else opening, complaint, *rng.sample(ASIDES, rng.randint(0, 3))]
        answer = (
            f"Thank you, {name}. I have passed your {item} to {DESKS[team]} in {team}, who will write to you today."
        )
        messages += [{"role": "user", "content": " ".join(asked)}, {"role": "assistant", "content": answer}]
    return messages


def conversations(n, seed=0):
    """No two begin alike."""
    rng, found = random.Random(seed), {}
    while len(found) < n:
        messages = conversation(rng)
        found[messages[0]["content"]] = {"messages": messages}
    return list(found.values())
