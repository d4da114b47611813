"""Rewards a reply for naming its row's topic, and for being brief."""

import json
import sys

for line in sys.stdin:
    request = json.loads(line)
    reply, topic = request["completion"], request["item"]["topic"]
    on_topic, words = topic in reply.lower(), len(reply.split())
    print(json.dumps({"reward": on_topic - words / 20, "metrics": {"words": words}}), flush=True)
