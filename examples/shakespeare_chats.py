"""Conversations from Tiny Shakespeare: each speech is answered by the next.

python examples/shakespeare_chats.py input.txt > chats.jsonl
"""

import json
import sys
from pathlib import Path

speeches = [each.strip() for each in Path(sys.argv[1]).read_text().split("\n\n")]
short = [each if "\n" in each and len(each) < 160 else None for each in speeches]
for said, reply in zip(short[::2], short[1::2], strict=False):
    if said and reply:
        print(json.dumps({"messages": [{"role": "user", "content": said}, {"role": "assistant", "content": reply}]}))
