"""The tensor view in JupyterLab."""

import pytest

SETUP = """
import ml_dtypes, numpy as np, ortlab
cube = np.arange(2 * 3 * 40 * 50, dtype="f4").reshape(2, 3, 40, 50) - 3000
"""
NAN_COLOR = [255, 0, 255]
# The margins of the plot area.
LEFT, TOP, RIGHT, BOTTOM = 56, 8, 14, 22


@pytest.fixture(scope="module", autouse=True)
def expect(shared_notebook):
    from playwright.sync_api import expect

    shared_notebook.run_cell(SETUP)
    expect.set_options(timeout=30_000)
    return expect


def get_plot_point(view, x_fraction, y_fraction):
    """The canvas point at the given fractions of the plot area's width and height."""
    box = view.locator("canvas").bounding_box()
    width, height = box["width"] - LEFT - RIGHT, box["height"] - TOP - BOTTOM
    return {"x": LEFT + x_fraction * width, "y": TOP + y_fraction * height}


def count_pixels(view, color):
    return view.locator("canvas").evaluate(
        """(canvas, color) => {
            const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            let count = 0;
            for (let i = 0; i < data.length; i += 4)
                count += color.every((c, k) => data[i + k] === c);
            return count;
        }""",
        color,
    )


def wait_until_idle(view):
    view.locator(".ortlab-tensor[aria-busy=false]").wait_for()


def hover_plot(view, x_fraction, y_fraction):
    view.locator("canvas").hover(position=get_plot_point(view, x_fraction, y_fraction))
    return view.get_by_role("tooltip")


def test_hover_sliders_and_axes_give_exact_values(notebook, expect):
    view = notebook.show_view("ortlab.show(cube)")
    expect(view.locator(".ortlab-tensor-summary")).to_contain_text(
        "float32[2, 3, 40, 50]-3000 to 8999"
    )
    expect(view.get_by_role("img", name="Histogram").locator("span")).to_have_count(64)
    expect(hover_plot(view, 10.5 / 50, 5.5 / 40)).to_have_text("[0, 0, 5, 10] -2740.0")
    view.get_by_role("slider", name="Axis 1").fill("2")
    wait_until_idle(view)
    expect(view.get_by_label("Index on axis 1")).to_have_value("2")
    expect(hover_plot(view, 11.5 / 50, 5.5 / 40)).to_have_text("[0, 2, 5, 11] 1261.0")
    view.get_by_label("Rows").select_option("3")
    wait_until_idle(view)
    expect(view.get_by_label("Columns")).to_have_value("2")
    expect(hover_plot(view, 1.5 / 40, 7.5 / 50)).to_have_text("[0, 2, 1, 7] 1057.0")


def test_drag_zooms_and_keys_move_the_cursor(notebook, expect):
    view = notebook.show_view("ortlab.show(cube)")
    canvas = view.locator("canvas")
    corners = get_plot_point(view, 10.5 / 50, 10.5 / 40), get_plot_point(view, 39.5 / 50, 29.5 / 40)
    canvas.drag_to(canvas, source_position=corners[0], target_position=corners[1])
    wait_until_idle(view)
    canvas.click(position=get_plot_point(view, 0.01, 0.01))
    expect(view.locator("output")).to_have_text("[0, 0, 10, 10] -2490.0")
    notebook.page.keyboard.press("ArrowUp")
    expect(view.locator("output")).to_have_text("[0, 0, 9, 10] -2540.0")
    view.get_by_role("button", name="Fit").click()
    wait_until_idle(view)
    expect(hover_plot(view, 0.005, 0.005)).to_have_text("[0, 0, 0, 0] -3000.0")


def test_a_gigabyte_shows_its_one_nan_and_jumps_to_it(notebook, expect):
    view = notebook.show_view(
        "huge = np.zeros((16384, 16384), 'f4'); huge[12345, 678] = np.nan; huge[5, 9000] = 7\n"
        "ortlab.show(huge)"
    )
    expect(view.locator(".ortlab-tensor-warning")).to_have_text("1 NaN")
    assert count_pixels(view, NAN_COLOR) > 10
    view.get_by_role("button", name="First NaN").click()
    expect(view.locator("output")).to_have_text("[12345, 678] nan")
    view.get_by_role("button", name="Highest").click()
    view.get_by_role("button", name="Grid").click()
    expect(view.locator("td[aria-selected=true]")).to_have_text("7.0")


def test_the_grid_pages_and_has_every_digit(notebook, expect):
    view = notebook.show_view("ortlab.show(2**62 + np.arange(100 * 30).reshape(100, 30))")
    view.get_by_role("button", name="Grid").click()
    view.get_by_label("Index on axis 0").fill("99")
    expect(view.locator("tbody tr").last.locator("td").first).to_have_text(str(2**62 + 2970))


def test_the_initial_grid_follows_the_cursor_past_its_last_cell(notebook, expect):
    view = notebook.show_view("ortlab.show(np.array([f'w{i}' for i in range(100)]))")
    view.get_by_text("w31", exact=True).click()
    notebook.page.keyboard.press("ArrowRight")
    expect(view.locator("output")).to_have_text("[32] w32")
    assert view.locator("td[aria-selected=true]").all_inner_texts() == ["w32"]


def test_images_and_signals_open_in_their_own_modes(notebook, expect):
    view = notebook.show_view(
        "image = np.zeros((3, 64, 64), 'u1'); image[0], image[2] = 200, 50; ortlab.show(image)"
    )
    expect(view.get_by_role("button", name="Image")).to_have_attribute("aria-pressed", "true")
    assert count_pixels(view, [200, 0, 50]) > 10_000
    expect(hover_plot(view, 0.001, 0.001)).to_have_text("[0, 0, 0] 200, 0, 50")
    view = notebook.show_view(
        "wave = np.sin(np.arange(9e4) / 99); wave[777] = np.nan; ortlab.show(wave)"
    )
    expect(view.get_by_role("button", name="Line")).to_have_attribute("aria-pressed", "true")
    assert count_pixels(view, NAN_COLOR) > 100


def test_labels_distinguish_close_values(notebook):
    notebook.page.evaluate(
        """() => {
            const {prototype} = CanvasRenderingContext2D, {fillText} = prototype;
            window.written = [];
            window.restore = () => void (prototype.fillText = fillText);
            prototype.fillText = function (text, ...rest) {
                written.push(text);
                fillText.call(this, text, ...rest);
            };
        }"""
    )
    view = notebook.show_view("ortlab.show(np.linspace(1, 1.0001, 100))")
    axis_labels = view.locator(".ortlab-tensor-axis-labels span").all_inner_texts()
    assert "1.00004" in notebook.page.evaluate("restore(), written")
    assert axis_labels == ["1", "1.0001"]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("np.array(['<img src=x onerror=alert(1)>', 'é'])", "<img src=x onerror=alert(1)>"),
        ("np.array(0.1, 'f4')", "0.1"),
        ("np.zeros((0, 4))", "empty"),
        ("np.array([1.5, -2], ml_dtypes.float8_e4m3fn)", "-2"),
        ("np.array([True, False])", "False"),
    ],
)
def test_edge_case_tensors_are_shown(notebook, expect, source, text):
    expect(
        notebook.show_view(f"ortlab.show({source})").get_by_text(text, exact=True).first
    ).to_be_visible()


def test_a_difference_keeps_its_cursor_between_tabs(notebook, expect):
    view = notebook.show_view(
        "other = cube.copy(); other[1, 2, 3, 4] += 0.5; ortlab.show(other, against=cube)"
    )
    view.get_by_role("button", name="Highest").click()
    expect(view.locator("output")).to_have_text("[1, 2, 3, 4] 0.5")
    view.get_by_role("tab", name="this", exact=True).click()
    expect(view.locator("output")).to_have_text("[1, 2, 3, 4] 7154.5")


def test_zero_takes_the_color_of_the_theme(notebook):
    view = notebook.show_view("ortlab.show(np.zeros((40, 50)))")
    assert count_pixels(view, [250, 250, 250]) > 10_000
    notebook.set_theme(dark=True)
    notebook.page.evaluate("new Promise(requestAnimationFrame)")
    assert count_pixels(view, [24, 27, 33]) > 10_000
    notebook.set_theme(dark=False)
