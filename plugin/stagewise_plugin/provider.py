"""What Airflow learns about this provider when it starts."""

from __future__ import annotations

from collections.abc import ItemsView


class _FormFields(dict[str, object]):
    """Airflow asks for a provider's info while it is itself being imported, too early to import a back end.

    It reads the form's fields later, by `items`, and only where it needs them.
    """

    def __bool__(self) -> bool:
        return True

    def items(self) -> ItemsView[str, object]:  # type: ignore[override]
        from stagewise_plugin.form import form_fields

        return form_fields().items()


def _option(description: str, kind: str, default: str) -> dict[str, object]:
    return {
        "description": description,
        "version_added": "0.1.0",
        "type": kind,
        "example": None,
        "default": default,
    }


_OPTIONS = {
    "installation": _option(
        "Names this Airflow in stores and cloud labels. If empty, a random name is kept in a Variable.",
        "string",
        "",
    ),
    "max_calls": _option("The most calls that one stage may have.", "integer", "1000000"),
}


def get_provider_info() -> dict[str, object]:
    return {
        "package-name": "airflow-provider-stagewise",
        "name": "Stagewise",
        "description": "Map a Python function over many inputs, on machines that can vanish.",
        "connection-types": [
            {
                "connection-type": "stagewise",
                "hook-class-name": "stagewise_plugin.hook.StagewiseHook",
                "hook-name": "Stagewise",
                "conn-fields": _FormFields(),
                "ui-field-behaviour": {
                    "hidden-fields": ["host", "schema", "login", "password", "port"],
                    "relabeling": {},
                    "placeholders": {},
                },
            }
        ],
        "cli": ["stagewise_plugin.commands.get_commands"],
        "config": {"stagewise": {"description": "Settings of the stagewise provider.", "options": _OPTIONS}},
    }
