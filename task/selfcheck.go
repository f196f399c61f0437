//go:build selfcheck

package task

// selfcheck turns on checks that are too slow for every build.
const selfcheck = true

// assertLocked panics if nobody holds rt.mu.
func (rt *Runtime) assertLocked() {
	if rt.mu.TryLock() {
		panic("task: a Locked function was called without Runtime.mu")
	}
}
