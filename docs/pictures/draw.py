"""Redraw the pictures of Getting started by running that page: `python docs/pictures/draw.py`.

Each picture is the figure that the example before it leaves open.
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1]
EXAMPLE_OR_PICTURE = re.compile(r"^```python\n(.*?)^```|^!\[.*?\]\((.*?)\)", re.S | re.M)

namespace = {}
for example, picture in EXAMPLE_OR_PICTURE.findall((DOCS / "getting-started.md").read_text()):
    if picture:
        plt.gcf().set_size_inches(7.5, 3.4)
        plt.savefig(DOCS / picture, dpi=80)
        plt.close()
    else:
        exec(example, namespace)
