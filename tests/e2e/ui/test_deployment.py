import json
import re

from playwright.sync_api import expect

from stagewise.backends.registry import backend_from_json, filled_in


def test_each_services_own_health_check_passes(airflow):
    checks = {name: airflow.health_check(name) for name in airflow.services if name != "init"}
    assert {name: check.wait(120) for name, check in checks.items()} == dict.fromkeys(
        ["postgres", "api-server", "scheduler", "triggerer", "dag-processor"], 0
    )


def test_the_connection_form_makes_a_back_end(airflow, admin):
    page = admin.page
    page.goto(f"{airflow.url}/connections")
    page.get_by_role("button", name="Add Connection").click()
    page.locator("input[name=connection_id]").fill("from_form")
    page.get_by_role("dialog").get_by_role("combobox").first.fill("Stagewise")
    page.keyboard.press("Enter")
    page.get_by_role("button", name=re.compile("^Extra Fields$")).click()
    page.locator("[name=element_machines]").fill("3")
    page.locator("[name=element_hourly_price]").fill("0.25")
    admin.screenshot("form")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("dialog")).to_be_hidden()

    extra = json.loads(airflow.api.request("GET", "connections/from_form")["extra"])
    backend = backend_from_json(filled_in(extra))
    assert (backend.kind, backend.machines, backend.hourly_price) == ("local", 3, 0.25)
