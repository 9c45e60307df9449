"""A callback that keeps a diary in its state, and writes it out at the end."""

import json


class Diary:
    def on_step(self, event):
        event.state.setdefault("steps", []).append([event.step, event.total_steps])
        if event.step == 1:
            event.save()

    def on_end(self, event):
        (event.output_dir / "diary.json").write_text(json.dumps(event.state["steps"]))
