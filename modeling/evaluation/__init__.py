"""From a data file to metrics, for one model or for every checkpoint of a run."""
