"""Einstein summation: a plan from the subscripts and shapes, and the products that follow it."""
