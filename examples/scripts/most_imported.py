# Which modules does the standard library lean on most? Megabytes go in, and a few lines come out.
import asyncio
import re
from collections import Counter

names = await tools.list_modules()
sources = await asyncio.gather(*(tools.read_module(name) for name in names))
print(f"Read {len(names)} modules, {sum(map(len, sources)) / 1e6:.1f} MB of source.")

imported = Counter(
    module for source in sources for module in set(re.findall(r"^(?:import|from) (\w+)", source, re.MULTILINE))
)
dict(imported.most_common(8))
