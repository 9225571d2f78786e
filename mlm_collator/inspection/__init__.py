"""Seeing what a collator does (`auditing`, `explaining`) and what a model has learnt (`scoring`,
`comparing`)."""
