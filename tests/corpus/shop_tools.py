"""A small deterministic mock shop. Stdlib only; every result is plain JSON data.

`TOOLS` lists the tools. Call `reset()` before each script. Results do not depend on
the order in which concurrent calls arrive, and the tools are safe to call from threads.
"""

import copy
import csv
import hashlib
import io
import random
import threading
from datetime import UTC, datetime, timedelta
from typing import Any
from xml.sax.saxutils import escape

PAGE_SIZE = 25

_PRODUCT_ROWS = [
    ("Wireless Mouse", "electronics", "24.99"),
    ("Mechanical Keyboard", "electronics", "89.50"),
    ("USB-C Hub", "electronics", "39.95"),
    ("Noise Cancelling Headphones", "electronics", "199.00"),
    ("Ceramic Mug", "kitchen", "9.75"),
    ("French Press", "kitchen", "29.90"),
    ("Salt & Pepper Mill", "kitchen", "18.35"),
    ("Dotted Notebook", "office", "12.10"),
    ("Fountain Pen", "office", "45.00"),
    ("Desk Lamp", "office", "34.20"),
    ("Water Bottle", "outdoor", "15.49"),
    ("Trail Backpack", "outdoor", "74.99"),
]
_CUSTOMER_ROWS = [
    ("Alice Johnson", "US", "America/New_York"),
    ("Bob Smith", "GB", "Europe/London"),
    ("Chloé Martin", "FR", "Europe/Paris"),
    ("Daniel Müller", "DE", "Europe/Berlin"),
    ("Emi Tanaka", "JP", "Asia/Tokyo"),
    ("Farah Khan", "IN", "Asia/Kolkata"),
    ("Gabriel Souza", "BR", "America/Sao_Paulo"),
    ("Hannah Lee", "US", "America/Los_Angeles"),
    ("Ian O'Brien", "GB", "Europe/London"),
    ("Julia Weber", "DE", "Europe/Berlin"),
    ("Kenji Sato", "JP", "Asia/Tokyo"),
    ("Laura García", "US", "America/Chicago"),
    ("Marc Dubois", "FR", "Europe/Paris"),
    ("Nina Patel", "IN", "Asia/Kolkata"),
    ("Oliver Brown", "AU", "Australia/Sydney"),
]


def _build() -> tuple[dict, dict, list, dict]:
    rng = random.Random(20240301)

    def below(n: int) -> int:  # random() is the one method stable across Python versions
        return int(rng.random() * n)

    def pick(seq):
        return seq[below(len(seq))]

    products = {}
    for i, (name, category, price) in enumerate(_PRODUCT_ROWS, 1):
        sku = f"SKU-{i:03d}"
        products[sku] = {
            "sku": sku,
            "name": name,
            "category": category,
            "price": float(price),
            "stock": below(60),
        }

    customers = {}
    for i, (name, country, tz) in enumerate(_CUSTOMER_ROWS, 1):
        customers[i] = {
            "id": i,
            "name": name,
            "email": None if i in (7, 13) else f"{name.split()[0].lower().replace('é', 'e')}@example.com",
            "country": country,
            "timezone": tz,
            "tier": pick(["gold", "silver", "bronze"]),
        }

    orders = []
    when = datetime(2024, 1, 2, tzinfo=UTC)
    for i in range(110):
        when += timedelta(minutes=60 + below(2200))
        skus = sorted({pick(list(products)) for _ in range(1 + below(4))})
        items = [{"sku": s, "quantity": 1 + below(4), "unit_price": products[s]["price"]} for s in skus]
        cents = sum(round(it["unit_price"] * 100) * it["quantity"] for it in items)
        orders.append(
            {
                "id": 1001 + i,
                "customer_id": {11: 98, 47: 99, 83: 99}.get(i, 1 + below(15)),  # 98 and 99 are deleted
                "status": pick(
                    ["delivered"] * 4 + ["shipped"] * 2 + ["pending"] * 2 + ["cancelled", "refunded"]
                ),
                "created_at": when.strftime("%Y-%m-%dT%H:%M:%SZ"),
                "items": items,
                "total": cents / 100,
                "coupon": pick([None, None, None, "SPRING10", "VIP20"]),
            }
        )

    buf = io.StringIO()
    writer = csv.writer(buf, lineterminator="\n")
    writer.writerow(["sku", "name", "warehouse", "on_hand", "reorder_level"])
    for p in products.values():
        for warehouse in ("Austin, TX", "Leeds, UK"):
            writer.writerow([p["sku"], p["name"], warehouse, below(40), 10 + 5 * below(3)])

    xml = ['<?xml version="1.0"?>', '<catalog supplier="Acme Wholesale">']
    for p in products.values():
        cost = p["price"] * (0.45 + below(45) / 100)
        xml.append(
            f'  <item sku="{p["sku"]}"><name>{escape(p["name"])}</name>'
            f'<cost currency="USD">{cost:.2f}</cost><lead_days>{2 + below(20)}</lead_days></item>'
        )
    xml.append("</catalog>")

    html = [
        "<!DOCTYPE html>",
        "<html><head><title>Rival Store &ndash; Prices</title></head><body>",
        '<table id="prices">',
        "<tr><th>Product</th><th>Price</th></tr>",
    ]
    typos = {"Wireless Mouse": "Wireles Mouse", "USB-C Hub": "USB C Hub", "Desk Lamp": "LED Desk Lamp"}
    for p in products.values():
        price = p["price"] * (0.85 + below(30) / 100)
        html.append(
            f'<tr><td><a href="/p/{p["sku"].lower()}?ref=list&amp;v=2">'
            f"{escape(typos.get(p['name'], p['name']))}</a></td><td>${price:.2f}</td></tr>"
        )
    html += ["</table>", "</body></html>"]

    log = []
    when = datetime(2024, 3, 10, 6, 0, 0)
    for _ in range(150):
        when += timedelta(seconds=5 + below(170))
        status = pick([200] * 8 + [404, 500, 503])
        level = "ERROR" if status >= 500 else "WARN" if status >= 400 else "INFO"
        url = pick(
            [
                "/api/orders?page=" + str(1 + below(5)),
                "/api/checkout",
                "/api/cart",
                "/search?q="
                + pick(["desk+lamp", "usb-c%20hub", "mug", "caf%C3%A9+press"])
                + "&utm_source="
                + pick(["mail", "ads", "social"]),
            ]
        )
        log.append(
            f"{when:%Y-%m-%d %H:%M:%S} {level} user={1 + below(15)} GET {url} {status} {10 + below(900)}ms"
        )

    documents = {
        "inventory.csv": buf.getvalue(),
        "supplier.xml": "\n".join(xml) + "\n",
        "competitor.html": "\n".join(html) + "\n",
        "server.log": "\n".join(log) + "\n",
    }
    return products, customers, orders, documents


_PRODUCTS, _CUSTOMERS, _ORDERS, _DOCUMENTS = _build()
_lock = threading.Lock()
_seen_keys: set[str] = set()
OUTBOX: list[dict[str, str]] = []


def list_orders(page: int = 1) -> dict[str, Any]:
    """List orders, 25 per page, oldest first. Pages start at 1.

    Returns {"orders": [...], "page": int, "total_pages": int, "next_page": int | None}.
    Each order is {"id": int, "customer_id": int, "status": "pending" | "shipped" |
    "delivered" | "cancelled" | "refunded", "created_at": ISO 8601 UTC string,
    "items": [{"sku": str, "quantity": int, "unit_price": float}], "total": float,
    "coupon": str | None}. An order's customer may have been deleted.
    """
    if page < 1:
        raise ValueError("page must be 1 or greater")
    total_pages = -(-len(_ORDERS) // PAGE_SIZE)
    start = (page - 1) * PAGE_SIZE
    return {
        "orders": copy.deepcopy(_ORDERS[start : start + PAGE_SIZE]),
        "page": page,
        "total_pages": total_pages,
        "next_page": page + 1 if page < total_pages else None,
    }


def get_customer(id: int) -> dict[str, Any]:
    """Get a customer. Raises ValueError for an unknown id.

    Returns {"id": int, "name": str, "email": str | None, "country": str,
    "timezone": IANA name, "tier": "gold" | "silver" | "bronze"}.
    """
    if id not in _CUSTOMERS:
        raise ValueError(f"unknown customer {id}")
    return dict(_CUSTOMERS[id])


def get_product(sku: str) -> dict[str, Any]:
    """Get a product (SKU-001 to SKU-012). Raises KeyError for an unknown SKU.

    Returns {"sku": str, "name": str, "category": str, "price": float, "stock": int}.
    """
    return dict(_PRODUCTS[sku])


def read_document(name: str) -> str:
    """Read a document as text. Raises FileNotFoundError for an unknown name.

    inventory.csv: columns sku, name, warehouse, on_hand, reorder_level.
    supplier.xml: <catalog><item sku=""><name/><cost currency=""/><lead_days/></item></catalog>.
    competitor.html: a table of a rival's product names (links) and prices.
    server.log: lines like "2024-03-10 06:00:05 INFO user=3 GET /api/cart 200 41ms".
    """
    if name not in _DOCUMENTS:
        raise FileNotFoundError(f"no such document: {name}")
    return _DOCUMENTS[name]


def flaky_lookup(key: str) -> dict[str, Any]:
    """Look up a risk score. Raises ConnectionError the first time for each key; retry.

    Returns {"key": str, "score": int from 0 to 99}.
    """
    with _lock:
        first = key not in _seen_keys
        _seen_keys.add(key)
    if first:
        raise ConnectionError(f"temporary failure looking up {key}")
    return {"key": key, "score": int(hashlib.sha256(key.encode()).hexdigest(), 16) % 100}


def send_email(to: str, subject: str, body: str) -> dict[str, Any]:
    """Send an email (mock: it lands in OUTBOX). Raises ValueError for a bad address.

    Returns {"message_id": str, "to": str, "status": "queued"}.
    """
    if not isinstance(to, str) or "@" not in to:
        raise ValueError(f"invalid address: {to!r}")
    with _lock:
        OUTBOX.append({"to": to, "subject": subject, "body": body})
    digest = hashlib.sha256("\0".join((to, subject, body)).encode()).hexdigest()
    return {"message_id": f"msg-{digest[:10]}", "to": to, "status": "queued"}


TOOLS = [list_orders, get_customer, get_product, read_document, flaky_lookup, send_email]


def reset() -> None:
    """Forget flaky_lookup's keys and empty the outbox."""
    with _lock:
        _seen_keys.clear()
        OUTBOX.clear()
