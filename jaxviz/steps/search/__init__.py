"""Trying many plans for a step, and ranking them.

`layouts` lists the plans, `analytic_estimate` guesses what each costs, and `space` chooses the next
to compile. `search` compiles them, and `results` ranks them and says why.
"""
