"""A stage's secrets, encrypted in the store with a key that only Airflow has, in a Variable."""

from __future__ import annotations

import hmac
import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from airflow.sdk import Variable

from stagewise.airflow_compat import variable
from stagewise_worker.common.errors import ConfigError, Damaged
from stagewise_worker.protocol import codec
from stagewise_worker.protocol.layout import PlanFolder, digest
from stagewise_worker.stores.base import Store, to_json
from stagewise_worker.values.secret import Vault

KEY_ID_VARIABLE = "stagewise_key_id"
KEY_VARIABLE = "stagewise_secret_{}"
"""A name that makes Airflow mask it. Each key has its own, so tasks that race to make the first lose nothing."""


@dataclass(frozen=True)
class _Encrypted(codec.Document):
    key: str
    token: str


class Key:
    def __init__(self, id: str, secret: str) -> None:
        self.id = id
        self._secret = secret.encode()

    @classmethod
    def current(cls) -> Key:
        from cryptography.fernet import Fernet

        if (id := variable(KEY_ID_VARIABLE)) and (secret := variable(KEY_VARIABLE.format(id))):
            return cls(id, secret)
        id, secret = uuid.uuid4().hex[:12], Fernet.generate_key().decode()
        Variable.set(KEY_VARIABLE.format(id), secret, "Encrypts the secrets that stages are given.")
        Variable.set(KEY_ID_VARIABLE, id, "Names the key that stagewise encrypts with.")
        return cls(id, secret)

    def name_for(self, text: str) -> str:
        """Equal for equal texts, so that `reuse` sees a change, and of no help in guessing one."""
        return hmac.new(self._secret, text.encode("utf-8", "surrogatepass"), "sha256").hexdigest()[:24]

    def write(self, store: Store, folder: PlanFolder, vault: Vault) -> str:
        from cryptography.fernet import Fernet

        key = folder.vault(digest(to_json(sorted(vault.texts)), 32))
        token = Fernet(self._secret).encrypt(to_json(vault)).decode()
        store.create(key, _Encrypted(self.id, token).to_bytes())
        return key


@lru_cache(maxsize=16)
def read_vault(store: Store, key: str, read: Callable[[str], str | None] = variable) -> Vault:
    """`read` gives a Variable, and differs for a process that is neither a task nor a trigger."""
    from cryptography.fernet import Fernet, InvalidToken

    stored = codec.read(_Encrypted, store, key)
    name = KEY_VARIABLE.format(stored.key)
    if not (secret := read(name)):
        raise ConfigError(
            f"The stage's secrets need the Variable {name}, which is gone. Clear its plan task."
        )
    try:
        return Vault(**json.loads(Fernet(secret).decrypt(stored.token)))
    except (InvalidToken, ValueError):
        raise Damaged(f"{store.url}/{key}", f"the Variable {name} does not decrypt it") from None
