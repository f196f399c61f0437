//go:build !selfcheck

package task

const selfcheck = false

func (*Runtime) assertLocked() {}

func (*Runtime) assertDrainedLocked() {}
