"""The alarm table of docs/unattended.md."""

from pathlib import Path

from seedline.edge.supervision.alarms import Alarm

MANUAL_PATH = Path(__file__).parents[3] / "docs" / "unattended.md"


def test_documented_alarms_match_definitions():
    section = MANUAL_PATH.read_text("utf-8").partition("\n## Alarms\n")[2].partition("\n## ")[0]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in section.splitlines()]
    documented = [(int(row[0]), row[1], row[2], row[4]) for row in rows if row[0].isdigit()]
    assert documented == [(alarm.code, alarm.title, alarm.reaction.value, alarm.remedy) for alarm in Alarm]
