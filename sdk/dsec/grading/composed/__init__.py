"""Grades a member of a composition.

No process can be copied. So the tests find each service either *live*, with its memory and with
whatever the agent did to it, or *restarted* from its reviewed files. A grade takes these steps:

1. `layout.py` decides which volumes the grader may share with the other services.
2. `first_start.py` saves the composition as it is before any agent's changes, once for each task.
3. `review.py` saves the rollout, and drops what may not arrive in any service or volume.
4. `observation.py` asks the node what each service holds, and whether the agent has tampered with
   it or edited its files (`edits.py`).
5. `trials.py` starts a whole copy (`copies.py`), and sees which edits each start reads, which files
   and rows it overwrites (`rewrites.py`), and which services it calls.
6. `decision.py` concludes from those two which services restart. It does no I/O.
7. `start.py` readies the grader. If no live service would be left, the tests run in that copy.
   Otherwise the restarted services take the places of their originals, as the rollout's *guest*.
   A live service that their start calls has a *stand-in* until that start is over, so that no seed
   reaches it, unless the start keeps a session with it. `live_runs.py` records that tests have
   used the rollout.

For a grade at an earlier step, `past_services.py` supplies the rollout's members.
"""
