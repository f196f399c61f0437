package estimate

import "time"

// A Stage is how far a task has come, as far as its device's load goes.
type Stage uint8

// The stages, in order. A task may go from any to any.
const (
	Idle   Stage = iota // it counts in no load
	Placed              // it is unfinished
	Near                // all that it follows has been launched
	Active              // it is being launched, or has been
	stages
)

// A Load sums the tasks of a device that are in or past one stage.
type Load struct {
	Tasks   int
	Need    int64 // bytes of the budget
	Time    time.Duration
	guesses int // tasks whose kernel has run nowhere
}

// A Device is the work that one device has.
type Device struct {
	model       *Model
	index       int
	loads       [stages]Load
	added       [Near]time.Duration // all the time that has ever joined Placed, and Near
	busySince   time.Duration       // when work last ended, or began with none before it
	lastFetched time.Duration       // when uploads were last seen to end
}

// Load returns the sum of the tasks in or past a stage.
func (d *Device) Load(s Stage) Load { return d.loads[s] }

// Began says that d, which was idle, has work.
func (d *Device) Began(at time.Duration) { d.busySince = at }

// Ended says that some work has ended, and returns how long it took. That is counted from the end
// before it at the earliest, so kernels that share the device share its time.
func (d *Device) Ended(began, ended time.Duration) time.Duration {
	took := max(ended-max(began, d.busySince), 0)
	d.busySince = max(d.busySince, ended)
	return took
}

// Backlog returns how long d needs for its tasks in or past a stage. A task that is overdue is
// expected to go on for as long again, unless its time is only a guess.
func (d *Device) Backlog(s Stage, at time.Duration) time.Duration {
	active := &d.loads[Active]
	if active.Tasks == 0 || active.guesses > 0 {
		return d.loads[s].Time
	}
	elapsed, one := max(at-d.busySince, 0), active.Time/time.Duration(active.Tasks)
	return d.loads[s].Time - min(elapsed, 2*one-elapsed)
}

// A Task is one task's part in the loads of its device. Until Place is called it has none.
type Task struct {
	Timing *Timing // set before Place, if the task has a kernel

	device   *Device
	need     int64
	copyTime time.Duration
	stage    Stage
	marks    [Near]time.Duration // Device.added as it entered those stages
}

// Place moves t to d, in the same stage.
func (t *Task) Place(d *Device, need int64, copyTime time.Duration) {
	stage := t.stage
	t.SetStage(Idle)
	t.device, t.need, t.copyTime = d, need, copyTime
	t.SetStage(stage)
}

// Stage returns the stage of t.
func (t *Task) Stage() Stage { return t.stage }

// Time returns how long t is expected to occupy its device.
func (t *Task) Time() time.Duration { return t.Timing.On(t.device) + t.copyTime }

// SetStage counts t in the loads up to s, and in no others.
func (t *Task) SetStage(s Stage) {
	if s == t.stage || t.device == nil {
		return
	}
	d, expected, sign := t.device, t.Time(), 1
	if s < t.stage {
		sign = -1
	}
	for i := min(s, t.stage) + 1; i <= max(s, t.stage); i++ {
		l := &d.loads[i]
		l.Tasks, l.Need, l.Time = l.Tasks+sign, l.Need+int64(sign)*t.need, l.Time+time.Duration(sign)*expected
		if t.Timing != nil {
			t.Timing.on[d.index].tasks[i] += sign
			if !t.Timing.known {
				l.guesses += sign
			}
		}
		if sign > 0 && i <= Near {
			d.added[i-Placed] += expected
			t.marks[i-Placed] = d.added[i-Placed]
		}
	}
	t.stage = s
}

// EndsIn returns how long it is until t has ended, if its device works through the tasks in or past
// Placed or Near in the order in which they came. It is zero unless t is among those.
func (t *Task) EndsIn(s Stage, at time.Duration) time.Duration {
	if t.stage < s {
		return 0
	}
	later := t.device.added[s-Placed] - t.marks[s-Placed]
	return t.device.Backlog(s, at) - later
}
