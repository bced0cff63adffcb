"""Many runs at a glance: sweeps, comparisons and reports. All of it reads run folders, and none of it a model."""
