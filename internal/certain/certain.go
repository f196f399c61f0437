// Package certain tells which events end whatever the program does next.
//
// The program may end an event of its own only after some later lease is ready. If the tracker
// made that lease wait for the event, neither would end. So an event is certain only if the
// library made it, and all that it waited for then was certain too. Commands that have reached a
// driver are taken to end.
package certain

import "github.com/residency/residency/device"

// A Flag is embedded in the library's events. It is set before the event is handed out.
type Flag struct{ Certain bool }

func (f *Flag) certain() bool { return f.Certain }

// All reports whether every event is certain or nil. It calls no driver and takes no lock.
func All(events ...device.Event) bool {
	for _, ev := range events {
		if f, ok := ev.(interface{ certain() bool }); ev != nil && (!ok || !f.certain()) {
			return false
		}
	}
	return true
}
