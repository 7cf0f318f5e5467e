"""`check_function`: does a function give the same result sharded as on one device?"""

from jaxviz.checks.function.check import FunctionReport, check_function

__all__ = ["FunctionReport", "check_function"]
