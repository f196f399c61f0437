package clmem

import (
	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/stream"
)

const MaxViews = maxViews

// AsUnknownGPU returns d with none of what is known about its driver.
func (d Descriptor) AsUnknownGPU() Descriptor { return d.as(otherGPUTraits) }

// AsNVIDIA returns d to be driven the way that NVIDIA's devices are.
func (d Descriptor) AsNVIDIA() Descriptor { return d.as(nvidiaTraits) }

// WithFillLimit returns d with a driver whose fill may reach only so far.
func (d Descriptor) WithFillLimit(limit int64) Descriptor {
	d.traits.fillLimit = limit
	return d
}

func (d Descriptor) as(t traits) Descriptor {
	t.oneGrid = d.traits.oneGrid // the real driver would still abort
	d.traits, d.Info.Pinning = t, t.pinning
	return d
}

// Views counts the sub-buffers cached for m.
func Views(m device.Mem) int { return len(viewsOf(m.(*stream.Mem)).made) }

// DescribesParams reports whether the driver describes the first kernel found in p.
func (d *Device) DescribesParams(p device.Program) bool {
	err := d.core.UseModule(p, func(m stream.Module) error {
		_, err := m.(*module).kernels[0].Param(0)
		return err
	})
	return err == nil
}

// Open is the function Open for a descriptor that need not be among Devices.
func (d Descriptor) Open() (*Device, error) { return d.open() }

// BareBinary returns the driver's own binary of p.
func (d *Device) BareBinary(p device.Program) (binary []byte, err error) {
	err = d.core.UseModule(p, func(m stream.Module) error {
		binary, err = m.(*module).handle.Binary(d.driver.id)
		return err
	})
	return binary, err
}

// Labelled returns a driver's own binary as Device.Binary would on a platform.
func Labelled(platform string, bare []byte) []byte { return label{Maker: platform}.pack(bare) }
